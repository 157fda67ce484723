"""The container of every pack: a safetensors file with a format version and checksums.

docs/formats.md describes it. A reader keeps one descriptor, so a file that is replaced meanwhile
doesn't mix with the old one, and it gives out nothing that it hasn't checked.
"""

import errno
import json
import math
import os
import shutil
import stat
import weakref
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pumice.errors import PackError
from pumice.host.draft import Draft
from pumice.host.types import Array, Shape
from pumice.runtime.packs.safetensors import (
    DTYPES,
    MALFORMED,
    METADATA,
    Entry,
    encode_header,
    parse_entries,
)
from pumice.version import VERSION

FORMAT_VERSION = 2
MAX_HEADER_BYTES = 16 << 20

_MAGIC = b'{"__metadata__":{"format":"pumice",'
_CHECKSUMS = "checksums"
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# A piece is still in the CPU's cache when it is summed.
_PIECE = 256 << 10


class Spec(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def is_pack(path: Path) -> bool:
    """Whether a file starts as packs of every version do."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(8 + len(_MAGIC))[8:] == _MAGIC


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


class Writer:
    """Takes the tensors of `specs` in any order. `path` changes only at `commit`."""

    def __init__(
        self, path: Path, specs: Mapping[str, Spec], about: Mapping[str, str], *, replace: bool
    ) -> None:
        self._path = path
        self._specs = {_CHECKSUMS: Spec(DTYPES["U32"], (1 + len(specs),)), **specs}
        self._entries: dict[str, Entry] = {}
        self._sums: dict[str, int] = {}
        end = 0
        # The format allows no gaps, so wider types go first to stay aligned.
        for name, spec in sorted(self._specs.items(), key=lambda item: -item[1].dtype.itemsize):
            start, end = end, end + spec.nbytes
            self._entries[name] = Entry(path, _NAMES[spec.dtype], spec.shape, start, end)
        own = {"format": "pumice", "format_version": str(FORMAT_VERSION), "written_by": VERSION}
        self._header = encode_header({**own, **about}, self._entries)
        self.nbytes = len(self._header) + end
        with self._writing():
            if len(self._header) > MAX_HEADER_BYTES:
                raise OSError(errno.EFBIG, f"its header would pass {MAX_HEADER_BYTES >> 20} MiB")
            self._draft = Draft(path, replace=replace)

    def require_room(self, spare: int = 0) -> None:
        """Refuses at once what would fail after minutes."""
        with self._writing():
            disk = shutil.disk_usage(os.path.dirname(os.path.realpath(self._path)))
            if disk.total and disk.free < self.nbytes + spare:
                sizes = f"{self.nbytes / 1e6:.0f} MB, and {disk.free / 1e6:.0f} MB are free"
                raise OSError(errno.ENOSPC, f"it takes {sizes}")

    def write(self, name: str, array: Array) -> None:
        assert (array.dtype, array.shape) == self._specs[name], name
        content = _bytes_of(np.ascontiguousarray(array))
        self._sums[name] = zlib.crc32(content.data)
        self._put(content.data, len(self._header) + self._entries[name].start)

    def commit(self) -> None:
        sums = (self._sums[name] for name in sorted(self._specs) if name != _CHECKSUMS)
        self.write(_CHECKSUMS, np.array([zlib.crc32(self._header), *sums], np.uint32))
        self._put(memoryview(self._header), 0)
        with self._writing():
            self._draft.commit()

    def close(self) -> None:
        self._draft.close()

    def _put(self, content: memoryview, offset: int) -> None:
        with self._writing():
            while content:
                written = os.pwrite(self._draft.descriptor, content, offset)
                content, offset = content[written:], offset + written

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PackError(
                f"Can't write {self._path}: {error.strerror}. Choose another place for it."
            ) from error


class Reader:
    """An open pack, whose header is checked. Everything raises `PackError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            self.close = weakref.finalize(self, os.close, self._descriptor)
            try:
                self._read_header()
            except BaseException:
                self.close()
                raise

    def damaged(self, fault: str) -> PackError:
        return PackError(f"{self.path} is damaged: {fault}. Copy or pack it again.")

    def too_new(self, feature: str) -> PackError:
        return PackError(
            f"{self.path} has {feature}, which pumice {VERSION} can't read. Upgrade pumice."
        )

    def spec(self, name: str) -> Spec:
        if name not in self.entries:
            raise self.damaged(f"it lacks {name!r}")
        _, dtype, shape, start, end = self.entries[name]
        sound = dtype in DTYPES and len(shape) <= 8 and math.prod(filter(None, shape)) < 1 << 48
        if not sound or Spec(DTYPES[dtype], shape).nbytes != end - start:
            raise self.damaged(f"the type, shape and size of {name!r} don't agree")
        return Spec(DTYPES[dtype], shape)

    def read(self, name: str) -> Array:
        dtype, shape = self.spec(name)
        array = np.empty(shape, dtype)
        self._fill_and_check(name, _bytes_of(array))
        return array

    def _read_header(self) -> None:
        status = os.fstat(self._descriptor)
        is_file = stat.S_ISREG(status.st_mode)
        start = os.pread(self._descriptor, 8 + len(_MAGIC), 0) if is_file else b""
        if start[8:] != _MAGIC:
            raise PackError(f"{self.path} is not a pack. Give a file that pumice wrote.")
        data_start = 8 + int.from_bytes(start[:8], "little")
        if data_start > min(status.st_size, MAX_HEADER_BYTES):
            raise self.damaged("its header is truncated, or has a wrong length")
        text = os.pread(self._descriptor, data_start, 0)
        try:
            header = json.loads(text[8:])
            self.about: dict[str, str] = header[METADATA]
            # A later version may change all the rest.
            if (version := int(self.about["format_version"])) > FORMAT_VERSION:
                raise self.too_new(f"format version {version}")
            if version < 1 or not all(isinstance(value, str) for value in self.about.values()):
                raise ValueError
            self.entries = parse_entries(self.path, header, data_start)
        except MALFORMED:
            raise self.damaged("its header is not valid") from None
        self._check_extent(data_start, status.st_size)
        names = sorted(self.entries.keys() - {_CHECKSUMS})
        if self.spec(_CHECKSUMS) != (DTYPES["U32"], (1 + len(names),)):
            raise self.damaged("it hasn't a checksum for each tensor")
        sums = np.empty(1 + len(names), np.uint32)
        self._fill(_bytes_of(sums), self.entries[_CHECKSUMS].start)
        if zlib.crc32(text) != sums[0]:
            raise self.damaged("its header fails its checksum")
        self._sums = dict(zip(names, sums[1:].tolist(), strict=True))

    def _check_extent(self, end: int, size: int) -> None:
        for entry in sorted(self.entries.values(), key=lambda entry: (entry.start, entry.end)):
            if not end == entry.start <= entry.end:
                raise self.damaged("its tensors overlap or leave gaps")
            end = entry.end
        if size < end:
            raise self.damaged(f"it is truncated, with {size} of {end} bytes")
        if size > end:
            raise self.damaged(f"it has {size} bytes, but its tensors end at {end}")

    def _fill_and_check(self, name: str, content: Array) -> None:
        checksum = 0
        for done in range(0, len(content), _PIECE):
            piece = content[done : done + _PIECE]
            self._fill(piece, self.entries[name].start + done)
            checksum = zlib.crc32(piece.data, checksum)
        if checksum != self._sums[name]:
            raise self.damaged(f"{name!r} fails its checksum")

    def _fill(self, piece: Array, offset: int) -> None:
        with self._reading():
            while piece.size:
                if not (count := os.preadv(self._descriptor, [piece.data], offset)):
                    raise self.damaged("it was truncated while it was read")
                piece, offset = piece[count:], offset + count

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PackError(f"Can't read {self.path}: {error.strerror}.") from error
