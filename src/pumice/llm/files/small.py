"""Reads the small files of a model folder or a pack, and names what is wrong with a damaged one."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pumice.errors import ModelError
from pumice.llm.files.decoding import decode_text

# The largest tokenizers in use take about 35 MB.
MAX_FILE_BYTES = 128 << 20

SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
"""All that is read of a model beside its weights."""


@dataclass(frozen=True)
class Bundled:
    """The small files in a pack, or with a name one of them. It stands in for a `Path`."""

    pack: Path
    contents: Mapping[str, bytes]
    name: str = ""

    def __truediv__(self, name: str) -> "Bundled":
        return replace(self, name=name)

    def __str__(self) -> str:
        return f"{self.name} in {self.pack}"


Place = Path | Bundled


def damaged(path: Place, fault: str) -> ModelError:
    return ModelError(f"{path} {fault}. Download it again.")


def changed(path: Path | str) -> ModelError:
    return ModelError(f"{path} changed while it was read. Try again once it is whole.")


@contextmanager
def reading_found_files() -> Iterator[None]:
    """A program that saves a model may delete an old file first."""
    try:
        yield
    except FileNotFoundError as error:
        raise changed(error.filename) from None


def check_is_not_a_stand_in(path: Place, start: bytes) -> None:
    """Refuses what a failed download leaves under a file's name, given the file's first bytes."""
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer. Run 'git lfs pull' to get the file itself.")
    if start.startswith((b"<!doctype html", b"<html")):
        raise ModelError(f"{path} is an HTML page. Download the raw file, not the page about it.")


def is_present(path: Place) -> bool:
    """Whether the file exists. A link that leads nowhere is a fault, not an absent file."""
    if isinstance(path, Bundled):
        return path.name in path.contents
    if path.is_symlink() and not path.exists():
        raise ModelError(
            f"{path} is a link to {path.readlink()}, which is missing. "
            "Copy the folder again with its links resolved (cp -rL)."
        )
    return path.is_file()


@reading_found_files()
def read_bytes(path: Place) -> bytes:
    if isinstance(path, Bundled):
        return path.contents[path.name]
    if path.stat().st_size > MAX_FILE_BYTES:
        raise damaged(path, f"is larger than {MAX_FILE_BYTES >> 20} MiB")
    return path.read_bytes()


def read_text(path: Place) -> str:
    content = read_bytes(path)
    check_is_not_a_stand_in(path, content[:256])
    try:
        return decode_text(content, str(path))
    except ValueError as error:
        raise ModelError(str(error)) from None


def read_json(path: Place) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not is_present(path):
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise damaged(path, "does not hold a JSON object")
    return content
