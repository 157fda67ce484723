"""Which files of an output folder a run wrote, and so may replace.

A run lists its files with their SHA-256. One that was edited or replaced since is the user's.
"""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pumice.runtime.packs.safetensors import MALFORMED
from pumice.store.adapter import CONFIG_FILE, WEIGHTS_FILE
from pumice.store.checkpoint import INDEX_FILE, SINGLE_FILE, read_index
from pumice.store.small import SMALL_FILES
from pumice.store.sources import Sources

SUMMARY = "finetune.json"
PLOT = "loss.svg"

_ADAPTER_FILES = (CONFIG_FILE, WEIGHTS_FILE)
_MODEL_FILES = (SINGLE_FILE, INDEX_FILE, *SMALL_FILES)


def digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """The SHA-256 of each of these files that the folder has."""
    paths = {name: folder / name for name in names if (folder / name).is_file()}
    return {name: Sources().digests([path])[path.name] for name, path in paths.items()}


def files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def read_record(path: Path) -> dict[str, Any] | None:
    """A summary, or an unfinished run's record. None if the file is missing or something else."""
    with suppress(FileNotFoundError, IsADirectoryError, *MALFORMED):
        record: dict[str, Any] = json.loads(path.read_bytes())
        is_whole = isinstance(record["settings"], dict) and type(record["format"]) is int
        if is_whole and isinstance(record.get("files", {}), dict):
            return record
    return None


def recorded_files(folder: Path, record: Mapping[str, Any]) -> dict[str, str]:
    """The files of the record that are still as a run wrote them, with their digests."""
    if "files" not in record:  # then it was written by a release that always used the same names
        names = [*_ADAPTER_FILES]
        if record["settings"].get("full"):
            shards = (
                read_index(folder / INDEX_FILE).values() if (folder / INDEX_FILE).exists() else ()
            )
            names = [*(name for name in _MODEL_FILES if "/" not in name), *shards]
        return digests(folder, [PLOT, *names])
    inside = (name for name in record["files"] if name[:1] != "/" and ".." not in name.split("/"))
    found = digests(folder, inside)
    return {name: digest for name, digest in found.items() if record["files"][name] == digest}


def names_in_the_way(full: bool) -> list[str]:
    """The files that a result has, and those that a loader would take for a part of it."""
    text_files = [name for name in SMALL_FILES if name != "config.json"]
    return [SUMMARY, PLOT, *_ADAPTER_FILES, *(_MODEL_FILES if full else text_files)]


def require_own(folder: Path, names: Iterable[str], own: Mapping[str, str]) -> None:
    if others := [n for n in dict.fromkeys(names) if os.path.lexists(folder / n) and n not in own]:
        raise ValueError(
            f"{folder} holds {', '.join(others)}, which no run left there in this form, and which "
            "the result would replace or be mixed with. Choose another folder, or move that away."
        )
