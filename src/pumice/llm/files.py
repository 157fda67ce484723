"""Reads the small files of a model folder, and names what is wrong with a damaged one."""

import json
from pathlib import Path
from typing import Any

from pumice.errors import ModelError
from pumice.llm.text import decode_text

# The largest tokenizers in use take about 35 MB.
MAX_FILE_BYTES = 128 << 20


def damaged(path: Path, fault: str) -> ModelError:
    return ModelError(f"{path} {fault}. Download it again.")


def check_is_not_a_stand_in(path: Path, start: bytes) -> None:
    """Refuses what a failed download leaves under a file's name, given the file's first bytes."""
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer. Run 'git lfs pull' to get the file itself.")
    if start.startswith((b"<!doctype html", b"<html")):
        raise ModelError(f"{path} is an HTML page. Download the raw file, not the page about it.")


def is_present(path: Path) -> bool:
    """Whether the file exists. A link that leads nowhere is a fault, not an absent file."""
    if path.is_symlink() and not path.exists():
        raise ModelError(
            f"{path} is a link to {path.readlink()}, which is missing. "
            "Copy the folder again with its links resolved (cp -rL)."
        )
    return path.is_file()


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise damaged(path, f"is larger than {MAX_FILE_BYTES >> 20} MiB")
    content = path.read_bytes()
    check_is_not_a_stand_in(path, content[:256])
    try:
        return decode_text(content, str(path))
    except ValueError as error:
        raise ModelError(str(error)) from None


def read_json(path: Path) -> dict[str, Any]:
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
