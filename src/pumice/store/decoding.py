"""Turns the bytes of a text file into text, however an editor saved it."""

import codecs

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(content: bytes, source: str) -> str:
    """Reads UTF-8, or what a byte-order mark announces, and makes every line end a newline."""
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{source} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{source} is not UTF-8 text (it has NUL bytes). Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
