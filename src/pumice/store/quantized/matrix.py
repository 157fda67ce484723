"""A quantised matrix, and the checked access to the tensors that it is stored in."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from pumice.errors import ModelError
from pumice.host.types import Array, Floats, Shape
from pumice.runtime.packs.safetensors import DTYPES, Entry
from pumice.store.small import damaged
from pumice.store.sources import Sources

FLOATS = ("BF16", "F16", "F32")
FP8 = ("F8_E4M3", "F8_E5M2")
_DTYPES: dict[str, Any] = DTYPES | {
    "I8": np.int8,
    "I32": np.uint32,  # for the bits of packed codes
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}


@dataclass(frozen=True)
class Matrix:
    """Its value at [n, k] is `(codes[n, k] - zeros[n, g]) * scales[n, g]`, where g is `groups[k]`.

    Integer codes and zero points are signed, so symmetric rounding has zero points of 0.
    """

    codes: Array
    scales: Floats
    zeros: Array
    groups: Array

    def values(self, rows: range) -> Floats:
        some = slice(rows.start, rows.stop)
        values: Floats = self.codes[some].astype(np.float32)
        with np.errstate(all="ignore"):  # what isn't finite is refused when it is used
            if self.zeros.any():
                values -= self.zeros[some][:, self.groups]
            values *= self.scales[some][:, self.groups]
        return values


@dataclass(frozen=True)
class Stored:
    """A matrix whose tensors are checked, but not yet read."""

    bits: int | None
    """The width of its integer codes. None stands for FP8."""
    group_count: int
    zeros: Callable[[], Array]
    read: Callable[[], Matrix]

    @cached_property
    def column_bits(self) -> int:
        """As `Checkpoint.code_bits`. A zero point is taken off the codes, which may widen them."""
        if self.bits is None or self.group_count > 1:
            return 0
        zeros, half = self.zeros().astype(np.float32), 2 ** (self.bits - 1)
        reach = half + np.abs(zeros).max()
        fitting = (bits for bits in (4, 8) if reach <= 2 ** (bits - 1))
        return next(fitting, 0) if (zeros == np.rint(zeros)).all() else 0


@dataclass(frozen=True)
class Module:
    """The tensors of one linear layer, whose matrix has the `shape` [outputs, inputs]."""

    name: str
    shape: Shape
    entries: Mapping[str, Entry]
    """By the last part of their names."""
    sources: Sources
    known: set[str] = field(default_factory=set)
    """The parts that have been asked for."""

    def expect(self, part: str, dtypes: Sequence[str], *shape: int | None) -> Shape:
        """Checks a tensor, and gives its shape. An axis of None may have any length."""
        if part not in self.entries:
            raise self.refusal(f"lacks its '{part}'")
        entry = self.entries[part]
        self.known.add(part)
        if entry.dtype not in dtypes:
            raise self.refusal(f"has a '{part}' of type {entry.dtype}, not {' or '.join(dtypes)}")
        pairs = zip(entry.shape, shape, strict=False)
        fits = len(shape) == len(entry.shape) and all(b in (a, None) for a, b in pairs)
        if (shape and not fits) or not all(entry.shape):
            raise self.misshapen(part)
        size = math.prod(entry.shape) * np.dtype(_DTYPES[entry.dtype]).itemsize
        if entry.end - entry.start != size:
            raise damaged(entry.path, f"gives '{self.name}.{part}' a wrong number of bytes")
        return entry.shape

    def read(self, part: str) -> Array:
        path, dtype, shape, start, end = self.entries[part]
        tensor: Array = self.sources.read(path, start, end - start).view(_DTYPES[dtype])
        return tensor.reshape(shape)

    def groups(self, part: str, count: int, sizes: Sequence[int]) -> Callable[[], Array]:
        """Each input's group. A `part` lists them where the inputs were rounded out of order."""
        if part not in self.entries:
            size = self.runs(self.shape[1], count, sizes)
            return lambda: np.arange(self.shape[1]) // size
        self.expect(part, ["I32"], self.shape[1])

        def listed() -> Array:
            if (groups := self.read(part)).max() >= count:
                raise self.refusal(f"has a '{part}' that names groups beyond its {count}")
            return groups

        return listed

    def runs(self, length: int, count: int, sizes: Sequence[int]) -> int:
        """The size of `count` groups that cover `length`. Only the config's may leave a rest."""
        for size in (*sizes, length // count):
            if size > 0 and -(-length // size) == count and (size in sizes or not length % count):
                return size
        raise self.refusal(f"has {count} scales for {length} weights, which fits no group size")

    def misshapen(self, part: str) -> ModelError:
        return self.refusal(
            f"has a '{part}' of shape {list(self.entries[part].shape)}, which doesn't fit the "
            f"matrix of {list(self.shape)} that config.json calls for"
        )

    def refusal(self, fault: str) -> ModelError:
        path = next(iter(self.entries.values())).path
        return ModelError(f"{path}: '{self.name}' {fault}. Use the unquantised model.")


def unpack(words: Array, bits: int, count: int) -> Array:
    """The first `count` fields of each row of 32-bit words, less half their range, as int8.

    The fields lie end to end from the lowest bit up, and may straddle two words.
    """
    octets = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        fields = np.stack([octets >> shift for shift in range(0, 8, bits)], -1)
        fields = fields.reshape(len(words), -1)[:, :count]
    else:
        byte, shift = np.divmod(np.arange(count) * bits, 8)
        pairs = np.take(octets, byte + 1, 1, mode="clip").astype(np.uint16) << 8 | octets[:, byte]
        fields = (pairs >> shift.astype(np.uint16)).astype(np.uint8)
    signed: Array = (fields & (2**bits - 1)) - np.uint8(2 ** (bits - 1))
    return signed.view(np.int8)
