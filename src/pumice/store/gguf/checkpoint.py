"""A GGUF file's tensors, expanded to floats a few rows at a time, as the original had them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.errors import ModelError
from pumice.host.types import Array, Floats, Shape
from pumice.runtime.packs.safetensors import DTYPES, Entry
from pumice.store.checkpoint import Checkpoint, row_blocks
from pumice.store.gguf.dialect import Undo
from pumice.store.gguf.header import Header
from pumice.store.small import damaged
from pumice.store.sources import Sources

EMBEDDING, HEAD, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
LONG_FACTORS = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("short", "long")}

# The converter may store these tensors as one, with their rows in this order.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")


@dataclass(frozen=True)
class _Tensor:
    """Where the file has one of the model's tensors, and how its bytes become that."""

    entry: Entry
    shape: Shape
    rows: Array
    """The entry's row for each of the tensor's."""
    undo: Undo
    scale: float
    dtype: np.dtype[Any]

    def restored(self, values: Array) -> Array:
        if self.undo.columns is not None:
            values = values[:, self.undo.columns]
        with np.errstate(all="ignore"):  # what isn't finite is refused when it is used
            values = values if self.scale == 1 else values * np.float32(self.scale)
            if self.undo.values:
                values = self.undo.values(values.astype(np.float32))
            return values.astype(self.dtype, copy=False).reshape(len(values), *self.shape[1:])


@dataclass(frozen=True)
class _Table:
    """Expands only the rows that are looked up, so the table stays as small as it is stored."""

    tensor: _Tensor
    blocks: Array

    def __getitem__(self, rows: Sequence[int]) -> Array:
        tensor = self.tensor
        return tensor.restored(_expanded(self.blocks[tensor.rows[rows]], tensor.entry.dtype))


class GgufCheckpoint(Checkpoint):
    """`shapes` are of the model's tensors. The file must hold those, and none that it can't use."""

    def __init__(
        self,
        header: Header,
        sources: Sources,
        shapes: Mapping[str, Shape],
        undo: Callable[[str], Undo],
    ) -> None:
        self.folder, self.sources = header.paths[0], sources
        self.paths, self.stored = header.paths, header.tensors
        self.stored_as = _kinds_of_blocks(header)
        in_file = _naming(header)
        self.full_names = {name: in_file(name) for name in shapes}
        wanted = {self.full_names[name]: shape for name, shape in shapes.items()}
        self._tensors, used = {}, {ROPE_FACTORS, HEAD}  # an embedder leaves its head unused
        if self.stored.keys() >= set(LONG_FACTORS.values()):
            used.update(LONG_FACTORS.values())
        for name, shape in shapes.items():
            stored, first = self._find(self.full_names[name], wanted)
            entry, change, module = self.stored[stored], undo(name), stored.removesuffix("weight")
            rows = first + (np.arange(shape[0]) if change.rows is None else change.rows)
            factor = self.stored.get(f"{module}scale")  # NVFP4 has one for the whole tensor
            scale = float(read_vector(factor, sources, 1)[0]) if factor else 1.0
            dtype = DTYPES["F32"]
            if entry.dtype in DTYPES and not factor and not change.values:
                dtype = DTYPES[entry.dtype]
            elif stored == EMBEDDING and not name.startswith("lm_head"):
                dtype = DTYPES["F16"]  # a pack holds it in this type, far finer than any block
            self._tensors[name] = _Tensor(entry, shape, rows, change, scale, dtype)
            used |= {stored, f"{module}scale", f"{module}input_scale"}
        self._entries = {name: tensor.entry for name, tensor in self._tensors.items()}
        own = header.under(header.metadata.word("general.architecture"))
        self._refuse_others(used, own.count("block_count"))

    def shape(self, name: str) -> Shape:
        return self._tensors[name].shape

    def dtype(self, name: str) -> np.dtype[Any]:
        return self._tensors[name].dtype

    def read(self, name: str, rows: range | None = None) -> Array:
        tensor, entry = self._tensors[name], self._entries[name]
        rows = range(tensor.shape[0]) if rows is None else rows
        wanted = tensor.rows[rows.start : rows.stop]
        if len(entry.shape) == 1:
            vector = read_vector(entry, self.sources)
            return tensor.restored(vector.reshape(-1, *tensor.shape[1:])[wanted])
        result = np.empty((len(rows), *tensor.shape[1:]), tensor.dtype)
        for block in row_blocks(result.shape):
            some = wanted[block.start : block.stop]
            content = self._bytes(entry, range(some.min(), some.max() + 1))[some - some.min()]
            result[block.start : block.stop] = tensor.restored(_expanded(content, entry.dtype))
        return result

    def table(self, name: str) -> Any:
        entry = self._entries[name]
        return _Table(self._tensors[name], self._bytes(entry, range(entry.shape[0])))

    def table_bytes(self, name: str) -> int:
        return self._entries[name].end - self._entries[name].start

    def _bytes(self, entry: Entry, rows: range) -> Array:
        size = (entry.end - entry.start) // entry.shape[0]
        content = self.sources.read(entry.path, entry.start + rows.start * size, len(rows) * size)
        return content.reshape(len(rows), size)

    def _find(self, name: str, wanted: Mapping[str, Shape]) -> tuple[str, int]:
        """The stored tensor that holds `name`, and the row at which that starts."""
        stored, parts = name, [name]
        if name not in self.stored and name.count(".") == 3:
            block, module, kind = name.rsplit(".", 2)
            for whole, modules in _JOINED.items():
                names = [f"{block}.{each}.{kind}" for each in modules]
                if module in modules and wanted.keys() >= set(names):
                    stored, parts = f"{block}.{whole}.{kind}", names
        if stored not in self.stored:
            raise damaged(self.folder, f"lacks '{name}', which its settings call for")
        rows = [wanted[part][0] for part in parts]
        # The converter drops a convolution's axis of length one.
        shape = (
            sum(rows),
            *(size for size in wanted[name][1:-1] if size > 1),
            *wanted[name][1:][-1:],
        )
        if (found := self.stored[stored].shape) != shape and (1, *found) != shape:
            fault = (
                f"has '{stored}' of shape {list(found)}, but its settings call for {list(shape)}"
            )
            raise damaged(self.folder, fault)
        return stored, sum(rows[: parts.index(name)])

    def _refuse_others(self, used: set[str], blocks: int) -> None:
        """To leave a tensor out would give wrong text. Blocks past the last layer only draft."""
        last = max(int(block[1]) for name in used if (block := _BLOCK.match(name)))
        for name in self.stored:
            block = _BLOCK.match(name)
            if name not in used and not (block and last < int(block[1]) < blocks):
                raise ModelError(
                    f"{self.folder} has '{name:.80}', for which pumice's form of this architecture "
                    "has no place. Use another model."
                )


def read_vector(entry: Entry, sources: Sources, most: int = 2**31) -> Floats:
    if len(entry.shape) > 1 or entry.shape[0] > most:
        raise damaged(entry.path, f"has a list of factors of the shape {list(entry.shape)}")
    content = sources.read(entry.path, entry.start, entry.end - entry.start)
    return _expanded(content, entry.dtype).astype(np.float32)


def _expanded(blocks: Array, kind: str) -> Array:
    import gguf

    if kind in DTYPES:
        return blocks.view(DTYPES[kind])
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])


def _kinds_of_blocks(header: Header) -> str | None:
    counts: Counter[str] = Counter()
    for entry in header.tensors.values():
        counts[entry.dtype] += math.prod(entry.shape)
    kinds = [kind for kind, _ in counts.most_common() if kind not in DTYPES]
    return f"{', '.join(kinds)} blocks" if kinds else None


def holding(header: Header) -> Callable[[str], bool]:
    """Tells by a tensor's original name whether the file has it."""
    in_file = _naming(header)
    return lambda name: in_file(name) in header.tensors


def _naming(header: Header) -> Callable[[str], str]:
    """Gives a tensor's name in the file, from the table that llama.cpp's converter uses."""
    import gguf

    architectures = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(architectures[header.metadata.word("general.architecture")], 1)

    def in_file(name: str) -> str:
        if name.startswith("lm_head") and HEAD not in header.tensors:
            return EMBEDDING
        if experts := re.fullmatch(r"layers\.(\d+)\.\w+\.experts\.(\w+)_proj", name):
            return f"blk.{experts[1]}.ffn_{experts[2]}_exps.weight"
        layer = re.match(r"layers\.(\d+)\.", name)
        first = f"layers.0.{name[layer.end() :]}" if layer else name
        first = first.replace(".dt_bias", ".dt_proj.bias")
        suffixes = (".weight", ".bias")
        found = (
            table.get_name(f"model.{first}", suffixes) or table.get_name(first, suffixes) or name
        )
        return found.replace("blk.0.", f"blk.{layer[1]}.") if layer else found

    return in_file
