"""A model's safetensors files, from which a tensor, or some of its rows, is read at a time."""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from pumice.errors import ModelError
from pumice.host.types import Array, Floats, Shape
from pumice.runtime.packs.safetensors import DTYPES, MALFORMED, Entry, parse_entries
from pumice.store.saves import await_save
from pumice.store.small import (
    MAX_FILE_BYTES,
    Place,
    check_is_not_a_stand_in,
    damaged,
    is_present,
    read_json,
    read_small_files,
)
from pumice.store.sources import Sources, reading_found_files

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


_DTYPES = {name: DTYPES[name] for name in ("BF16", "F16", "F32", "F64")}
# What PEFT, task heads and multimodal wrappers put before the names of a text model's tensors.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|text_model|bert|roberta)\.)+")
_BLOCK_VALUES = 2 << 20
_SAMPLE_BYTES = 512


class Checkpoint:
    """Tensors by their names within the text model, such as `layers.0.mlp.up_proj.weight`."""

    stored_as: str | None = None
    """How its matrices are quantised in their files, if they are."""

    @reading_found_files()
    def __init__(self, folder: Path, sources: Sources, file: str | None = None) -> None:
        self.folder, self.sources = folder, sources
        self.paths: list[Path] = []
        """The files that decide its values."""
        self.stored = self._open(file or self._choose_file())
        """Every tensor, by the name that its file gives it."""
        self.full_names = {_plain_name(name): name for name in self.stored}
        self._entries = {name: self.stored[full] for name, full in self.full_names.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shape(self, name: str) -> Shape:
        return self._entries[name].shape

    def dtype(self, name: str) -> np.dtype[Any]:
        """The type that `read` gives."""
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
        return self.sources.digests(self.paths)

    def file_bytes(self) -> int:
        return sum(map(self.sources.size, self.paths))

    def samples(self) -> Iterator[Array]:
        """A few bytes from the middle of each tensor, in which two trained models differ."""
        for path, _, _, start, end in self.stored.values():
            middle = (start + end) // 2
            yield self.sources.read(path, middle, max(0, min(_SAMPLE_BYTES, end - middle)))

    def read(self, name: str, rows: range | None = None) -> Array:
        """The tensor, or a run of its rows."""
        path, dtype, shape, start, end = self._entries[name]
        rows, row_bytes = range(shape[0]) if rows is None else rows, (end - start) // shape[0]
        content = self.sources.read(path, start + rows.start * row_bytes, len(rows) * row_bytes)
        tensor = content.view(_DTYPES[dtype]).reshape(len(rows), *shape[1:])
        return tensor.astype(np.float32) if dtype == "F64" else tensor

    def code_bits(self, name: str) -> int:
        """4 or 8 if a matrix is integers of that width times a scale for each row, or else 0."""
        return 0

    def codes(self, name: str) -> tuple[Array, Floats]:
        """The int8 codes and the scales of a matrix that has `code_bits`."""
        raise NotImplementedError

    def table(self, name: str) -> Any:
        """The tensor in memory, as something that a list of row numbers can index."""
        return self.read(name)

    def table_bytes(self, name: str) -> int:
        return math.prod(self.shape(name)) * self.dtype(name).itemsize

    def float32(self, name: str) -> Floats:
        return self.read(name).astype(np.float32, copy=False)

    def _choose_file(self) -> str:
        """Chooses as transformers does, so that every program takes a folder for the same model."""
        config = read_small_files(self.folder, self.sources, ["config.json"]) / "config.json"
        for name in weight_files(config):
            self.sources.note(self.folder / name)
            if is_present(self.folder / name):
                return name
        raise refusal_of_other_formats(str(self.folder), [p.name for p in self.folder.iterdir()])

    def _open(self, name: str) -> dict[str, Entry]:
        if not name.endswith(".json"):
            return self._read_header(self.folder / name)
        self.paths.append(self.folder / name)
        shards, found = read_index(read_small_files(self.folder, self.sources, [name]) / name), {}
        await_save(self.folder / name, {self.folder / shard for shard in shards.values()})
        for shard in sorted(set(shards.values())):
            if not is_present(self.folder / shard):
                raise damaged(self.folder / shard, f"is missing, though {name} lists it")
            found[shard] = self._read_header(self.folder / shard)
        return {key: found[shard][key] for key, shard in shards.items() if key in found[shard]}

    def _read_header(self, path: Path) -> dict[str, Entry]:
        self.paths.append(path)
        size = self.sources.size(path)
        start = self.sources.read(path, 0, min(size, 256)).tobytes()
        check_is_not_a_stand_in(path, start)
        data_start = 8 + int.from_bytes(start[:8], "little")
        if data_start > min(size, MAX_FILE_BYTES):
            raise damaged(path, "is truncated, or is not a safetensors file")
        header = self.sources.read(path, 8, data_start - 8).tobytes()
        try:
            entries = parse_entries(path, json.loads(header), data_start)
        except MALFORMED:
            raise damaged(path, "has a damaged safetensors header") from None
        needed = max((entry.end for entry in entries.values()), default=0)
        if needed > size:
            raise damaged(path, f"is truncated: it has {size} of {needed} bytes")
        return entries


class Derived(Checkpoint):
    """Gives other tensors than its `base` does, from the same files."""

    def __init__(self, base: Checkpoint) -> None:
        self.base, self.folder, self.sources = base, base.folder, base.sources
        self.paths, self.stored, self.full_names = base.paths, base.stored, base.full_names
        self.stored_as = base.stored_as

    def __contains__(self, name: str) -> bool:
        return name in self.base

    def samples(self) -> Iterator[Array]:
        return self.base.samples()


def _plain_name(name: str) -> str:
    """The first BERT checkpoints have TensorFlow's names for a norm's tensors."""
    name = _WRAPPERS.sub("", name)
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def row_blocks(shape: Shape) -> list[range]:
    """Cuts a tensor's rows into runs of a few megabytes. Each is whole tiles when it is packed."""
    step = max(_BLOCK_VALUES // math.prod(shape[1:]) // 64, 1) * 64
    return [range(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def weight_files(config: Place) -> list[str]:
    """The names under which a folder may have its weights or their index, the preferred first."""
    named = read_json(config).get("transformers_weights")
    return [named] if named and is_inside_folder(named) else [SINGLE_FILE, INDEX_FILE]


def read_index(path: Place) -> dict[str, str]:
    """The shard of each tensor."""
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(map(is_inside_folder, shards.values())):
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
    if ggufs := sorted(name for name in files if name.lower().endswith(".gguf")):
        # Packing rounds the weights again, so the most exact file is the best.
        best = next((name for name in ggufs if "q8_0" in name.lower()), ggufs[0])
        example = f"{model}/{best}" if Path(model).is_dir() else f"{model}:{best}"
        return ModelError(f"{model} has GGUF files. Name the one to run, such as {example}.")
    suffixes = {PurePosixPath(name).suffix for name in files}
    if ".onnx" in suffixes and suffixes.isdisjoint((".safetensors", ".bin")):
        return ModelError(
            f"{model} has ONNX files; {supported}. Give the model that they were exported from, "
            "or run one of the files with pumice.onnx."
        )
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


def is_inside_folder(name: object) -> bool:
    if not isinstance(name, str):
        return False
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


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
