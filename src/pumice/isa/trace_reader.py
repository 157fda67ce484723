"""Reads a trace file, checking every size before it allocates and every value before it is used."""

import json
import os
import zipfile
import zlib
from itertools import pairwise
from pathlib import Path
from tokenize import TokenError
from typing import Any

import ml_dtypes
import numpy as np

from pumice.errors import TraceError
from pumice.host.types import Array
from pumice.isa import trace
from pumice.isa.trace import Checks, Submit, Trace, TraceJob, TraceTask, Write

_WINDOW = 1 << 32
_MOST_WORDS = 1 << 17  # what the PC's 16-bit amount can fetch
_PLAIN_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float16", "float32")
_TYPES = {name: np.dtype(name) for name in _PLAIN_TYPES} | {
    "bfloat16": np.dtype(ml_dtypes.bfloat16)
}
_STRUCTURE = ("format_version", "regions", "submits", "dtype", "atol", "rtol", "more_checks")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, SyntaxError, TokenError)


def load_trace(path: str | os.PathLike[str], shown_as: Path | None = None) -> Trace:
    """Raises `TraceError` if the file is unreadable, malformed, inconsistent or too large."""
    path = Path(path)
    name = shown_as or path
    try:
        if path.exists() and not path.is_file():
            raise TraceError("it is not a file; name a .npz trace")
        with zipfile.ZipFile(path) as file:
            return _trace(_Archive(file))
    except TraceError as error:
        raise TraceError(f"{name}: {error}") from None
    except OSError as error:
        raise TraceError(f"{name}: can't be read: {error.strerror or error}") from None
    except (*_DAMAGE, RuntimeError) as error:  # zipfile's word for encrypted or exotic members
        cause = str(error).partition("\n")[0][:100]
        raise TraceError(f"{name}: not a trace, or damaged ({cause}); get a new copy") from None


def _limit(what: str, count: int, most: int) -> None:
    if count > most:
        raise TraceError(f"too large: {count} {what}, and the limit is {most}")


class _Archive:
    """Hands out one-dimensional arrays, without believing their headers."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        self._read: dict[str, Array] = {}
        members = file.infolist()
        _limit("arrays", len(members), trace.MOST_ARRAYS)
        _limit("bytes of arrays", sum(m.file_size for m in members), trace.MOST_DATA_BYTES)
        if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
            raise TraceError("it is compressed in a way that NumPy does not write")

    def array(self, name: str, dtype: np.dtype[Any], most: int) -> Array:
        if name not in self._read:
            self._read[name] = self._load(name, dtype, most)
        if self._read[name].dtype != dtype:
            raise TraceError(f"array {name!r} is used as two types")
        return self._read[name]

    def _load(self, name: str, dtype: np.dtype[Any], most: int) -> Array:
        try:
            member = self._file.getinfo(f"{name}.npy")
        except KeyError:
            raise TraceError(f"array {name[:40]!r} is missing") from None
        with self._file.open(member) as stream:
            is_first_version = np.lib.format.read_magic(stream) == (1, 0)
            if not is_first_version:
                raise TraceError(f"array {name!r} has an oversized header")
            shape, _, found = np.lib.format.read_array_header_1_0(stream)
            if found != dtype or len(shape) != 1:
                raise TraceError(f"array {name!r} must be one-dimensional {dtype.name}")
            _limit(f"elements in array {name!r}", shape[0], most)
            size = shape[0] * dtype.itemsize
            if size != member.file_size - stream.tell():
                raise TraceError(f"array {name!r} is not as long as its header says")
            return np.frombuffer(stream.read(size), dtype, shape[0])


class _Node:
    """A JSON value that knows its place, for messages."""

    def __init__(self, value: Any, place: str) -> None:
        self.value = value
        self.place = place

    def wrong(self, should: str) -> TraceError:
        return TraceError(f"{self.place} must be {should}")

    def get(self, key: str, default: Any = None) -> "_Node":
        if not isinstance(self.value, dict):
            raise self.wrong("an object")
        if key not in self.value and default is None:
            raise TraceError(f"{self.place} lacks {key!r}")
        return _Node(self.value.get(key, default), f"{self.place}.{key}")

    def items(self, least: int, most: int) -> list["_Node"]:
        if not isinstance(self.value, list) or len(self.value) < least:
            raise self.wrong(f"a list of at least {least}")
        _limit(f"items in {self.place}", len(self.value), most)
        return [_Node(item, f"{self.place}[{i}]") for i, item in enumerate(self.value)]

    def integer(self, low: int = 0, high: int = _WINDOW - 1) -> int:
        if type(self.value) is not int or not low <= self.value <= high:
            raise self.wrong(f"an integer from {low} to {high}")
        return self.value

    def pair(self) -> tuple[int, int]:
        first, second = self.items(2, 2)
        return first.integer(), second.integer()

    def tolerance(self) -> float:
        if type(self.value) not in (int, float) or not 0 <= self.value < 1e300:
            raise self.wrong("a finite number, zero or more")
        return float(self.value)

    def choice(self, *choices: Any) -> Any:
        if not any(type(self.value) is type(c) and self.value == c for c in choices):
            raise self.wrong("one of " + ", ".join(json.dumps(choice) for choice in choices))
        return self.value


class _Regions:
    def __init__(self, node: _Node) -> None:
        self.listed = [item.pair() for item in node.items(1, trace.MOST_REGIONS)]
        _limit("bytes of regions", sum(size for _, size in self.listed), trace.MOST_MAPPED_BYTES)
        ordered = sorted(self.listed)
        if any(not size or iova + size > _WINDOW for iova, size in ordered):
            raise node.wrong("ranges of the 32-bit address space, none of them empty")
        if any(iova + size > following for (iova, size), (following, _) in pairwise(ordered)):
            raise node.wrong("ranges that don't overlap")
        self._starts, sizes = np.array(trace.merged(ordered), np.int64).T
        self._ends = self._starts + sizes

    def room(self, iova: Any) -> Any:
        """The mapped bytes from each IOVA on."""
        index = np.searchsorted(self._starts, iova, side="right") - 1
        return np.maximum(self._ends[index] - iova, 0) * (index >= 0)


def _trace(archive: _Archive) -> Trace:
    text = archive.array("meta", _TYPES["uint8"], trace.MOST_META_BYTES).tobytes()
    meta = _Node(json.loads(text), "meta")
    version = max(meta.get(key, 1).integer(1) for key in ("format_version", "format"))
    if version > trace.FORMAT_VERSION:
        raise TraceError(
            f"it has format version {version}, and this pumice reads up to "
            f"{trace.FORMAT_VERSION}; upgrade pumice"
        )
    regions = _Regions(meta.get("regions"))
    nodes = meta.get("submits").items(1, trace.MOST_SUBMITS)
    reader = _SubmitReader(archive, regions, nodes[0].get("abi").choice("rknpu", "rocket"))
    submits = [reader.submit(node) for node in nodes]
    kinds = [meta, *meta.get("more_checks", []).items(0, 64)]
    checks = [_checks(archive, kind, str(index or "")) for index, kind in enumerate(kinds)]
    for group in checks:
        if (group.submit >= len(submits)).any():
            raise TraceError("a check follows a submit that the trace doesn't have")
        if (regions.room(group.iova) < group.expected.itemsize).any():
            raise TraceError("a check lies outside the regions")
    about = {key: value for key, value in meta.value.items() if key not in _STRUCTURE}
    return Trace(regions.listed, submits, [c for c in checks if c.expected.size], about)


def _checks(archive: _Archive, kind: _Node, suffix: str) -> Checks:
    dtype = _TYPES[kind.get("dtype").choice(*_TYPES)]
    iova = archive.array("check_iova" + suffix, _TYPES["uint32"], trace.MOST_DATA_BYTES)
    submit = archive.array("check_submit" + suffix, _TYPES["uint16"], trace.MOST_DATA_BYTES)
    expected = archive.array("expected" + suffix, trace.stored_type(dtype), trace.MOST_DATA_BYTES)
    if not iova.size == submit.size == expected.size:
        raise TraceError("the arrays of checks differ in length")
    atol, rtol = kind.get("atol").tolerance(), kind.get("rtol").tolerance()
    return Checks(iova, submit, expected.view(dtype), atol, rtol)


class _SubmitReader:
    def __init__(self, archive: _Archive, regions: _Regions, abi: str) -> None:
        self._archive = archive
        self._regions = regions
        self._abi = abi
        self._tasks = self._written = 0

    def submit(self, node: _Node) -> Submit:
        abi = node.get("abi").choice(self._abi)
        jobs = [self._job(job) for job in node.get("jobs").items(1, trace.MOST_TASKS)]
        writes = [self._write(w) for w in node.get("writes", []).items(0, trace.MOST_ARRAYS)]
        if abi == "rocket":
            return Submit(abi, jobs, writes, fd=node.get("fd", 0).integer())
        ranges = [item.pair() for item in node.get("subcore_task").items(0, 5)]
        names = ("flags", "core_mask", "task_start", "task_number")
        ioctl = {name: node.get(name).integer() for name in names}
        return Submit(abi, jobs, writes, subcore_task=ranges, **ioctl)

    def _job(self, node: _Node) -> TraceJob:
        tasks = node.get("tasks").items(1, trace.MOST_TASKS)
        self._tasks += len(tasks)
        _limit("tasks", self._tasks, trace.MOST_TASKS)
        return TraceJob(
            node.get("core").integer(-1, 2),
            node.get("chained").choice(False, True),
            [self._task(task) for task in tasks],
            node.get("flags", 0).integer(),
        )

    def _task(self, node: _Node) -> TraceTask:
        most = _MOST_WORDS - (4 if self._abi == "rknpu" else 0)
        task = TraceTask(node.get("regcmd").integer(), node.get("amount").integer(1, most))
        for name in ("enable_mask", "op_idx", "int_mask", "int_clear", "regcfg_offset"):
            setattr(task, name, node.get(name, getattr(task, name)).integer())
        return task

    def _write(self, node: _Node) -> Write:
        iova, name = node.get("iova").integer(), node.get("data")
        if not isinstance(name.value, str):
            raise name.wrong("the name of an array")
        room = int(self._regions.room(iova))
        data = self._archive.array(name.value, _TYPES["uint8"], room or 1 << 20)
        if data.size > room:
            raise node.wrong("inside the regions")
        self._written += data.size
        _limit("bytes written", self._written, trace.MOST_WRITTEN_BYTES)
        return Write(iova, data)
