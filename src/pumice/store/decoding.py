"""Turns the bytes of a text file into text, however an editor saved it."""

import json
from typing import BinaryIO

MAX_TEXT_BYTES = 16 << 20


def read_user_text(file: BinaryIO, source: str) -> str:
    content = file.read(MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        raise ValueError(f"{source} is larger than {MAX_TEXT_BYTES >> 20} MiB. Give a part of it.")
    return decode_text(content, source)


def decode_text(content: bytes, source: str) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, and makes every line end a newline."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{source} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{source} is not UTF-8 text (it has NUL bytes). Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
