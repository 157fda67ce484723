"""The header of a safetensors file: its length in 8 bytes, then JSON that locates each tensor."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from pumice.host.types import Shape

METADATA = "__metadata__"
DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F64": np.dtype(np.float64),
    "I32": np.dtype(np.int32),
    "U8": np.dtype(np.uint8),
    "U32": np.dtype(np.uint32),
}
MALFORMED = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)
"""What JSON of an unexpected form raises."""


class Entry(NamedTuple):
    """A tensor. `start` and `end` count from the start of its file."""

    path: Path
    dtype: str
    shape: Shape
    start: int
    end: int


def parse_entries(path: Path, header: Mapping[str, Any], data_start: int) -> dict[str, Entry]:
    """Raises one of `MALFORMED`."""
    entries = {}
    for name, fields in header.items():
        if name == METADATA:
            continue
        start, end = fields["data_offsets"]
        shape = tuple(fields["shape"])
        if any(type(number) is not int or number < 0 for number in (start, end, *shape)):
            raise ValueError
        dtype = str(fields["dtype"])
        entries[name] = Entry(path, dtype, shape, data_start + start, data_start + end)
    return entries


def encode_header(metadata: Mapping[str, str], entries: Mapping[str, Entry]) -> bytes:
    """All that precedes the data, for entries that count from the data's start."""
    header: dict[str, Any] = {METADATA: metadata}
    for name, (_, dtype, shape, start, end) in entries.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return len(text).to_bytes(8, "little") + text
