"""Reads the metadata and the list of tensors of a GGUF file, or of all parts of a split one.

The format is in `docs/gguf.md` of ggml. The `gguf` package has a reader, but it maps the file,
which gives SIGBUS if someone cuts the file short, and it believes every count in the header.
"""

import math
import re
import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from pumice.errors import ModelError
from pumice.runtime.packs.safetensors import Entry
from pumice.store.settings import Settings
from pumice.store.small import MAX_FILE_BYTES, check_is_not_a_stand_in, damaged, is_present
from pumice.store.sources import Sources

MAGIC = b"GGUF"
PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
"""The name of one part of a split file."""

# The largest vocabularies have about a million values in all, with their merges and scores.
_MOST_VALUES = 1 << 22
_MOST_NAMES = 1 << 16
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PIECE = 1 << 20


@dataclass(frozen=True)
class Header:
    paths: list[Path]
    metadata: Settings
    tensors: dict[str, Entry]
    """Their shapes are in NumPy's order, and their types are llama.cpp's names, such as Q4_K."""

    def under(self, prefix: str) -> Settings:
        """The metadata whose keys start with `prefix` and a dot, by the rest of each key."""
        start, found = f"{prefix}.", self.metadata.values.items()
        values = {key.removeprefix(start): value for key, value in found if key.startswith(start)}
        return Settings(values, f"{self.metadata.source}, {prefix}")


def read_header(path: Path, sources: Sources) -> Header:
    """`path` may be any part of a split file."""
    given = _Reader(path, sources).header()
    if (count := given.metadata.count("split.count", 1, least=0)) < 2:
        return given
    if not (name := PART.fullmatch(path.name)) or int(name[3]) != count:
        raise ModelError(
            f"{path} is one of {count} parts, but isn't named NAME-00001-of-{count:05}.gguf or the "
            "like, so the others can't be found. Give the parts their first names."
        )
    parts = []
    for number, each in enumerate(map(path.with_name, part_names(path.name))):
        if not is_present(each):
            raise damaged(each, f"is missing, though the model has {count} parts")
        parts.append(given if each == path else _Reader(each, sources).header())
        if parts[-1].metadata.values.get("split.no") != number:
            raise damaged(each, f"doesn't hold part {number + 1} of the model")
    tensors = {name: entry for part in parts for name, entry in part.tensors.items()}
    if len(tensors) != parts[0].metadata.count("split.tensors.count"):
        raise damaged(path, "and the other parts don't hold the tensors of one whole model")
    return Header([part.paths[0] for part in parts], parts[0].metadata, tensors)


def part_names(name: str) -> list[str]:
    """The names of all parts, given that of any one."""
    if not (part := PART.fullmatch(name)) or not int(part[3]):
        return [name]
    return [f"{part[1]}-{n + 1:05}-of-{part[3]}.gguf" for n in range(int(part[3]))]


class _Reader:
    def __init__(self, path: Path, sources: Sources) -> None:
        self._path, self._sources, self._size = path, sources, sources.size(path)
        self._content = bytearray(sources.read(path, 0, min(self._size, _PIECE)).data)
        self._at = self._values = 0

    def header(self) -> Header:
        check_is_not_a_stand_in(self._path, bytes(self._content[:256]))
        if self._take(4) != MAGIC:
            raise damaged(self._path, "doesn't start as a GGUF file does")
        if (version := self._number("I")) not in (2, 3):
            found = f"has GGUF version {version}" if version & 0xFFFF else "is big-endian"
            raise ModelError(
                f"{self._path} {found}, but pumice reads little-endian files of versions 2 and 3. "
                "Convert the model again, or use the original."
            )
        tensors, keys = (self._count(what, _MOST_NAMES) for what in ("tensors", "settings"))
        values = {self._text(): self._value(self._number("I")) for _ in range(keys)}
        metadata = Settings(values, str(self._path))
        listed = [self._tensor() for _ in range(tensors)]
        alignment, entries = metadata.count("general.alignment", 32), {}
        first = end = self._at + -self._at % alignment
        for name, (_, kind, shape, offset, size) in listed:
            # llama.cpp insists on this too. It catches forks that number their types differently.
            if first + offset != end + -end % alignment or name in entries:
                raise damaged(self._path, f"has a damaged header: '{name:.80}' is out of place")
            entries[name] = Entry(self._path, kind, shape, first + offset, first + offset + size)
            end = entries[name].end
        if entries and end > self._size:
            raise damaged(self._path, f"is truncated: it has {self._size} of {end} bytes")
        return Header([self._path], metadata, entries)

    def _tensor(self) -> tuple[str, Entry]:
        """Its entry has its offset and its size in place of a start and an end."""
        name, axes = self._text(), self._count("axes of a tensor", 4, "I")
        shape = tuple(self._count("values along an axis", 2**31) for _ in range(axes))[::-1]
        number, offset = self._number("I"), self._number("Q")
        if not (kind := _block_type(number)):
            raise ModelError(
                f"{self._path}: '{name:.80}' has the block type {_type_name(number)}, which the "
                "gguf package can't expand. Upgrade that, or use another file, such as Q8_0."
            )
        type_name, values, size = kind
        if not shape or not all(shape) or shape[-1] % values:
            raise damaged(self._path, f"gives '{name:.80}' a shape that isn't whole blocks")
        return name, Entry(self._path, type_name, shape, offset, math.prod(shape) // values * size)

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._items(kind, 1)[0]
        kind, count = self._number("I"), self._count("values", _MOST_VALUES - self._values)
        self._values += count
        return self._items(kind, count)

    def _items(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise damaged(self._path, f"has a damaged header: no setting can be of type {kind}")
        layout = struct.Struct(f"<{count}{_NUMBERS[kind]}")
        return list(layout.unpack(self._take(layout.size)))

    def _count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := self._number(code)) > most:
            raise damaged(self._path, f"has a damaged header: it claims {count} {what}")
        return count

    def _number(self, code: str) -> int:
        return int.from_bytes(self._take(struct.calcsize(code)), "little")

    def _text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _take(self, size: int) -> bytearray:
        start, end = self._at, self._at + size
        if end > len(self._content):
            if end > MAX_FILE_BYTES:
                limit = MAX_FILE_BYTES >> 20
                raise damaged(self._path, f"has a damaged header: it claims over {limit} MiB")
            if end > self._size:
                raise damaged(self._path, "is truncated: it ends within its header")
            have, wanted = len(self._content), min(end + _PIECE, self._size, MAX_FILE_BYTES)
            self._content += self._sources.read(self._path, have, wanted - have).data
        self._at = end
        return self._content[start:end]


@cache
def _block_type(number: int) -> tuple[str, int, int] | None:
    """The name, values and bytes of a block, if the `gguf` package can expand that type."""
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(number)
        values, size = gguf.GGML_QUANT_SIZES[kind]
        gguf.dequantize(np.zeros((1, size), np.uint8), kind)
    except (ValueError, KeyError, NotImplementedError):
        return None
    return kind.name, values, size


def _type_name(number: int) -> str:
    import gguf

    return next((kind.name for kind in gguf.GGMLQuantizationType if kind == number), str(number))
