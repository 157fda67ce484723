"""Reads training data from a file or a folder. A fault is named by its file and its line."""

import gzip
import hashlib
import json
import re
import zlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pumice.store.decoding import decode_text
from pumice.torch.finetune import tables
from pumice.torch.finetune.columns import FORMS, Choice, is_header, read_choice, standard_row
from pumice.torch.finetune.records import Record, read_record

MAX_BYTES = 64 << 20
_MOST_FILES = 100_000

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OTHER_SUFFIXES = (".arrow", ".xlsx", ".xls", ".ods", ".docx", ".pdf", ".zip", ".zst")
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_NO_DATA = re.compile(r"\..*|~\$.*|.*~|__MACOSX|Thumbs\.db|desktop\.ini")


@dataclass(frozen=True)
class Data:
    path: Path
    records: list[Record]
    digest: str


def read_data(path: Path, columns: str | None = None) -> Data:
    choice, digest, room = read_choice(columns), hashlib.sha256(), MAX_BYTES
    records: list[Record] = []
    by_kind: dict[bool, Path] = {}
    for index, file in enumerate(_files_in(path) if path.is_dir() else [path]):
        content, suffix = _content(file, room)
        if (room := room - len(content)) < 0:
            raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Give a part of it.")
        text = None if suffix == ".parquet" else decode_text(content, str(file))
        digest.update(b"\0" * bool(index) + (content if text is None else text.encode()))
        if text is not None and not text.strip():
            continue
        rows = _rows(file, suffix, content, text, choice)
        by_kind[rows is None] = file
        if len(by_kind) > 1:
            raise ValueError(
                f"{path} has both plain text ({by_kind[True].name}) and rows of examples "
                f"({by_kind[False].name}). Give one file, or a folder with one kind."
            )
        source = f"{file}, {'row' if text is None else 'line'}"
        found = _records(rows, source, choice) if rows else [Record(1, (text or "").strip("\n"))]
        records += [replace(record, source=source) for record in found]
    if not records:
        raise ValueError(f"{path} holds nothing to train on. Give text or rows of examples.")
    digest.update(json.dumps(choice, sort_keys=True).encode() if choice else b"")
    return Data(path, records, digest.hexdigest())


def _files_in(folder: Path) -> list[Path]:
    """Without hidden files, and those that editors and file managers leave."""
    found, folders = list[Path](), [folder]
    while folders:
        for path in folders.pop().iterdir():
            if not _NO_DATA.fullmatch(path.name):
                (folders if path.is_dir() else found).append(path)
        if len(found) + len(folders) > _MOST_FILES:
            raise ValueError(f"{folder} has over {_MOST_FILES:,} files. Give a part of it.")
    return sorted(found)


def _content(path: Path, limit: int) -> tuple[bytes, str]:
    """Up to one byte past the limit, and the suffix that says what it is."""
    is_packed = path.suffix.lower() == ".gz"
    if (suffix := (Path(path.stem) if is_packed else path).suffix.lower()) in _OTHER_SUFFIXES:
        raise ValueError(f"{path} is a {suffix} file. Save it as CSV, JSON Lines or plain text.")
    try:
        with gzip.open(path) if is_packed else path.open("rb") as file:
            return file.read(limit + 1), suffix
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}). Get it again.") from None


def _rows(
    path: Path, suffix: str, content: bytes, text: str | None, choice: Choice
) -> tables.Rows | None:
    """None for plain text."""
    if text is None:
        return tables.parquet_rows(content, MAX_BYTES)
    if suffix in _JSON_SUFFIXES or _LOOKS_LIKE_JSON.match(text):
        return tables.json_rows(text)
    if suffix in (".csv", ".tsv") or choice:
        if found := tables.delimiter_of(text, partial(is_header, choice=choice)):
            return tables.delimited_rows(text, *found)
        first = json.dumps(text.lstrip().partition("\n")[0], ensure_ascii=False)
        wanted = f"--columns names {', '.join(choice.values())}." if choice else FORMS
        raise ValueError(f"{path} starts with {first:.200}, and has no known header. {wanted}")
    # Excel's "Unicode text" is a TSV file with the suffix of a text.
    head = text.partition("\n")[0]
    if "\t" in head and tables.delimiter_of(head, partial(is_header, choice={})) == ("\t", 0):
        return tables.delimited_rows(text, "\t", 0)
    return None


def _records(rows: tables.Rows, source: str, choice: Choice) -> list[Record]:
    records, line = [], 1
    try:
        for line, row in rows:
            records.append(read_record(line, standard_row(row, choice)))
    except ValueError as error:
        at = error.line if isinstance(error, tables.Fault) else line
        raise ValueError(f"{source} {at}: {error}") from None
    return records
