"""Reads the rows of a data file, each with the number of its line: JSON, CSV, TSV or Parquet."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from pumice.torch.finetune.columns import plain

Rows = Iterator[tuple[int, Any]]

# Joining files leaves their byte-order marks in the middle, and people add commas to JSON Lines.
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_TITLE_ROWS = 10


class Fault(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def parquet_rows(content: bytes, limit: int) -> Rows:
    """Numbered from 1. Bytes and dates become objects, so that none passes for a text."""
    import pyarrow.parquet

    size, numbers = 0, itertools.count(1)
    try:
        for batch in pyarrow.parquet.ParquetFile(io.BytesIO(content)).iter_batches(64):
            if (size := size + batch.nbytes) > limit:
                raise Fault(next(numbers), f"the rows pass {limit >> 20} MiB here. Give a part.")
            text = json.dumps(batch.to_pylist(), default=lambda x: {"type": type(x).__name__})
            yield from ((next(numbers), row) for row in json.loads(text))
    except (pyarrow.ArrowException, OSError) as error:
        raise Fault(next(numbers), f"not valid Parquet ({error}). Export it again.") from None


def delimiter_of(text: str, is_header: Callable[[Collection[str]], bool]) -> tuple[str, int] | None:
    """What separates the cells, and how many lines of titles come before the header."""
    for index, line in enumerate(text[: 1 << 16].split("\n")[:_TITLE_ROWS]):
        for delimiter in [x for x in _DELIMITERS if x in line] or [_NO_DELIMITER]:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if is_header([*map(plain, cells)]):
                return delimiter, index
    return None


def delimited_rows(text: str, delimiter: str, titles: int) -> Rows:
    """Every cell stays text: 007 and NA are what they spell."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = itertools.islice(io.StringIO(text), titles, None)
    is_spaced = f"{delimiter} " in text.split("\n", titles + 1)[titles]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line, quoting = titles + 1, "Put such a text in double quotes, and double each one inside it."
    try:
        names = [plain(cell) for cell in next(reader)]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise Fault(line, f'two columns are named "{twice[0]:.40}". Rename one.')
        named = max(index for index, name in enumerate(names) if name) + 1
        while (line := titles + reader.line_num + 1) and (cells := next(reader, None)) is not None:
            if not "".join(cells).strip() or [plain(cell) for cell in cells] == names:
                continue
            if "".join(cells[named:]).strip():
                raise Fault(line, f"it has more cells than the header's {named}. {quoting}")
            yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
    except csv.Error as error:
        raise Fault(line, f"a double quote is out of place ({error}). {quoting}") from None


def json_rows(text: str) -> Rows:
    """Each value and the line where it starts, whether it takes one line or several."""
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    text = text.rstrip()
    start, end = _skip(text, 0), len(text)
    if text.startswith("[", start):
        if not text.endswith("]"):
            last = text.count("\n") + 1
            raise Fault(last, "the array has no closing ]. Check that the file is whole.")
        start, end = _skip(text, start + 1), end - 1
    line, counted = 1, 0
    while start < end:
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, stop = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            cause = f"{error.msg.removesuffix(' at')} at {place}"
            raise Fault(line, f"not valid JSON ({cause}). Correct or remove it.") from None
        except (ValueError, RecursionError) as error:
            raise Fault(line, f"{error}. Correct or remove it.") from None
        yield line, value
        start = _skip(text, stop)


def _skip(text: str, position: int) -> int:
    found = _BETWEEN_VALUES.match(text, position)
    return found.end() if found else position


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f'the key "{key:.40}" appears twice')
        values[key] = value
    return values
