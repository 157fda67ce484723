"""A model's safetensors files, mapped one tensor at a time.

Each tensor gets a mapping of its own, which ends with the array. So a weight's pages and its file
descriptor are gone as soon as it is packed. (The safetensors package copies what it returns.)
"""

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pumice.errors import ModelError
from pumice.host.types import Shape
from pumice.llm.files.rows import CheckpointRows
from pumice.llm.files.small import (
    MAX_FILE_BYTES,
    changed,
    check_is_not_a_stand_in,
    damaged,
    is_present,
    read_json,
    reading_found_files,
)
from pumice.llm.files.stamps import Stamp, stamp
from pumice.runtime.packs.safetensors import DTYPES, MALFORMED, Entry, parse_entries

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


_DTYPES = {name: DTYPES[name] for name in ("BF16", "F16", "F32", "F64")}
# What PEFT, task heads and multimodal wrappers put before the names of a text model's tensors.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|text_model)\.)+")


class Checkpoint:
    """Tensors by their names within the text model, such as `layers.0.mlp.up_proj.weight`."""

    @reading_found_files()
    def __init__(self, folder: Path, file: str | None = None) -> None:
        self.folder, self._file = folder, file
        self.stamps: dict[Path, Stamp] = {}
        """The files that decide its values, each as it was before it was first read."""
        self._stored = stored = self._open(folder / file) if file else self._find_tensors()
        self.full_names = {_WRAPPERS.sub("", name): name for name in stored}
        self._entries = {name: stored[full] for name, full in self.full_names.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shape(self, name: str) -> Shape:
        return self._entries[name].shape

    def dtype(self, name: str) -> np.dtype[Any]:
        """The type that `mapped` gives."""
        dtype = self._entries[name].dtype
        return _DTYPES["F32" if dtype == "F64" else dtype]

    def tie(self, first: str, second: str) -> None:
        """Lets either tensor stand in for the other. If both are stored, each is itself."""
        for name, other in ((first, second), (second, first)):
            if other in self._entries:
                self._entries.setdefault(name, self._entries[other])

    def require(self, tensors: Iterable[tuple[str, Shape]]) -> None:
        """Checks that these tensors can all be read, before any time is spent on one."""
        for name, shape in tensors:
            if name not in self._entries:
                raise ModelError(
                    f"The weights in {self.folder} lack '{name}', which config.json calls for. "
                    "Use the config and the weights of one and the same model."
                )
            _check_entry(name, self._entries[name], shape)

    def digests(self) -> dict[str, str]:
        """The SHA-256 of each file that decides its values, which is what the Hub lists too."""
        digests = {path.name: _digest(path) for path in self.stamps}
        if (touched := self.touched()) and not self._is_laid_out_as_read():
            raise changed(touched[0])
        return digests

    def _is_laid_out_as_read(self) -> bool:
        """A file that was replaced after its header was read may have its tensors elsewhere."""
        return Checkpoint(self.folder, self._file)._stored == self._stored

    def touched(self) -> list[Path]:
        """The files that may have changed since they were first read."""
        return [path for path, before in self.stamps.items() if _stamp_if_there(path) != before]

    def require_unchanged(self, digests: Mapping[str, str]) -> None:
        """What was read since `digests` were taken must not be a mixture of two models."""
        for path in self.touched():
            now = _stamp_if_there(path)
            if now is None or _digest(path) != digests[path.name]:
                raise changed(path)
            self.stamps[path] = now

    def mapped(self, name: str) -> NDArray[Any]:
        """A read-only view of the file, in the type that the tensor's header gives."""
        entry = self._entries[name]
        with _reopen(entry.path) as file:  # given a path, NumPy resolves it too
            try:
                content = np.memmap(file, np.uint8, "r", entry.start, entry.end - entry.start)
            except ValueError:  # it is shorter than when its header was read
                raise changed(entry.path) from None
        tensor = np.asarray(content).view(_DTYPES[entry.dtype]).reshape(entry.shape)
        if tensor.dtype == np.float64:
            return tensor.astype(np.float32)
        # Older writers don't pad the header, which leaves tensors at odd addresses.
        return tensor.copy() if entry.start % tensor.itemsize else tensor

    def table(self, name: str) -> CheckpointRows | NDArray[Any]:
        entry = self._entries[name]
        with _reopen(entry.path) as file:
            return CheckpointRows(file, entry, self.stamps)

    def float32(self, name: str) -> NDArray[np.float32]:
        return self.mapped(name).astype(np.float32)

    def _find_tensors(self) -> dict[str, Entry]:
        folder = self.folder
        if is_present(index := folder / INDEX_FILE):
            self.stamps[index] = stamp(index)
            shards = read_index(index)
            # Saving one file over a sharded model deletes the shards but may leave their index.
            is_stale = not any(is_present(folder / shard) for shard in set(shards.values()))
            if not (is_stale and is_present(folder / SINGLE_FILE)):
                return self._follow_index(shards)
        if is_present(folder / SINGLE_FILE):
            return self._open(folder / SINGLE_FILE)
        raise refusal_of_other_formats(str(folder), [path.name for path in folder.iterdir()])

    def _follow_index(self, shards: dict[str, str]) -> dict[str, Entry]:
        found = {}
        for shard in sorted(set(shards.values())):
            if not is_present(self.folder / shard):
                raise damaged(self.folder / shard, f"is missing, though {INDEX_FILE} lists it")
            found[shard] = self._open(self.folder / shard)
        return {name: found[shard][name] for name, shard in shards.items() if name in found[shard]}

    def _open(self, path: Path) -> dict[str, Entry]:
        self.stamps[path] = stamp(path)
        return _read_header(path)


def read_index(path: Path) -> dict[str, str]:
    """The shard of each tensor."""
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(map(_is_inside_folder, shards.values())):
        raise damaged(path, "has no 'weight_map' from tensors to files in its folder")
    return shards


def refusal_of_other_formats(model: str, files: Collection[str]) -> ModelError:
    """Says what a folder or repository holds in place of a config and safetensors weights."""
    supported = "pumice reads Hugging Face folders with config.json and safetensors weights"
    if "adapter_config.json" in files:
        return ModelError(
            f"{model} is a PEFT adapter without its base model; {supported}. "
            "Name the base model, and give this folder as its adapter (--adapter)."
        )
    if any(name.lower().endswith(".gguf") for name in files):
        return ModelError(f"{model} has GGUF weights; {supported}. Use the original model.")
    if "config.json" not in files:
        return ModelError(f"{model} has no config.json; {supported}.")
    if any(name.endswith(".safetensors") for name in files):
        return ModelError(f"{model} has neither {SINGLE_FILE} nor {INDEX_FILE}. Download it again.")
    if any(name.endswith((".bin", ".pt", ".pth")) for name in files):
        return ModelError(
            f"{model} has only pickled PyTorch (.bin) weights; {supported}. "
            "Load it in transformers and call save_pretrained() to convert them."
        )
    return ModelError(f"{model} has no {SINGLE_FILE}; {supported}. Download it again.")


def _reopen(path: Path) -> BinaryIO:
    with reading_found_files():
        return path.open("rb", buffering=0)


def _stamp_if_there(path: Path) -> Stamp | None:
    try:
        return stamp(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with _reopen(path) as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def _is_inside_folder(name: object) -> bool:
    if not isinstance(name, str):
        return False
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def _read_header(path: Path) -> dict[str, Entry]:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(256)
        check_is_not_a_stand_in(path, start)
        data_start = 8 + int.from_bytes(start[:8], "little")
        if data_start > min(size, MAX_FILE_BYTES):
            raise damaged(path, "is truncated, or is not a safetensors file")
        file.seek(8)
        header = file.read(data_start - 8)
    try:
        entries = parse_entries(path, json.loads(header), data_start)
    except MALFORMED:
        raise damaged(path, "has a damaged safetensors header") from None
    needed = max((entry.end for entry in entries.values()), default=0)
    if needed > size:
        raise damaged(path, f"is truncated: it has {size} of {needed} bytes")
    return entries


def _check_entry(name: str, entry: Entry, shape: Shape) -> None:
    if entry.dtype not in _DTYPES:
        raise ModelError(
            f"{entry.path}: '{name}' is of type {entry.dtype}; supported are "
            f"{', '.join(_DTYPES)}. Use the unquantised model."
        )
    if entry.shape != shape:
        raise ModelError(
            f"{entry.path}: '{name}' has shape {list(entry.shape)}, but config.json calls for "
            f"{list(shape)}. Use the config and the weights of one and the same model."
        )
    if entry.end - entry.start != math.prod(shape) * _DTYPES[entry.dtype].itemsize:
        raise damaged(entry.path, f"gives '{name}' a wrong number of bytes")
