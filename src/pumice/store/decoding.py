"""Turns the bytes of a text file into text, however an editor saved it."""

import json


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
