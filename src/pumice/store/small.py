"""Reads the small files of a model folder or a pack, and names what is wrong with a damaged one."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pumice.errors import ModelError
from pumice.store.decoding import decode_text
from pumice.store.sources import Sources, reading_found_files

# The largest tokenizers in use take about 35 MB.
MAX_FILE_BYTES = 128 << 20

TEMPLATE_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *TEMPLATE_FILES,
)
SMALL_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES)
"""All that is read of a language model beside its weights."""
MODULES_FILE = "modules.json"
"""An embedder has it. It leads to further files."""


@dataclass(frozen=True)
class Bundled:
    """A model's small files in memory, or with a name one of them. It stands in for a `Path`."""

    origin: Path
    """The pack or the folder that they were read from."""
    contents: Mapping[str, bytes]
    paths: dict[str, Path] = field(default_factory=dict)
    """Where a folder has each file, or would have it."""
    name: str = ""

    def __truediv__(self, name: str) -> "Bundled":
        return replace(self, name=name)

    def __str__(self) -> str:
        if not self.name:
            return str(self.origin)
        return str(self.paths.get(self.name) or f"{self.name} in {self.origin}")


Place = Path | Bundled


def damaged(path: Place, fault: str) -> ModelError:
    return ModelError(f"{path} {fault}. Download it again.")


def read_small_files(folder: Path, sources: Sources, names: Iterable[str] = SMALL_FILES) -> Bundled:
    paths, contents = {name: folder / name for name in names}, {}
    for name, path in paths.items():
        sources.note(path)
        if is_present(path):
            _check_size(path, size := sources.size(path))
            contents[name] = sources.read(path, 0, size).tobytes()
    return Bundled(folder, contents, paths)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise damaged(path, f"is larger than {MAX_FILE_BYTES >> 20} MiB")


def check_is_not_a_stand_in(path: Place, start: bytes) -> None:
    """Refuses what a failed download leaves under a file's name, given the file's first bytes."""
    text = start.decode(json.detect_encoding(start), "replace").lstrip().lower()
    if text.startswith("version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer. Run 'git lfs pull' to get the file itself.")
    if text.startswith(("<!doctype html", "<html")):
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
    _check_size(path, path.stat().st_size)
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
