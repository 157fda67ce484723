"""The messages between a client and the daemon.

The socket is SOCK_SEQPACKET, so a message arrives whole or not at all. Each has a kind, and a
number that its reply repeats. Anything large lies in shared memory, and a message says where. The
header, the greeting's `protocol` and `FAILED` stay as they are in every version.
"""

import json
import math
import struct
from enum import IntEnum
from typing import Any

import numpy as np

from pumice import errors
from pumice.compiler.tiles import Tiles
from pumice.graph.formats import format_of
from pumice.host.types import Array

VERSION = 3

MESSAGE_BYTES = 64 << 10
GRAPH_BYTES = 4 << 20
GRAPH_NODES = 16384
SHARED_BYTES = 4 << 30

HEADER = struct.Struct("<BI")
TEXT_CHARACTERS = MESSAGE_BYTES // 16
"""So many fit in a message, however JSON must escape them."""

_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (*vars(errors).values(), ValueError, TypeError, IndexError, OverflowError)
    if isinstance(kind, type) and issubclass(kind, Exception)
}


class Kind(IntEnum):
    REQUEST = 1  # a JSON object, whose `do` names the request
    RUN = 2  # int64s: a program, its mailbox, and the batch of each pool that it uses
    DONE = 3  # a JSON object, or nothing
    FAILED = 4  # a JSON object: the error's class and text
    GONE = 5  # the daemon has dropped this program, and ran nothing: send its graph again


def to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def from_json(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError("a message is not a JSON object")
    return value


def check_graph_size(nodes: int, size: int) -> None:
    if nodes > GRAPH_NODES or size > GRAPH_BYTES:
        found = f"{nodes:,} nodes" if nodes > GRAPH_NODES else f"{size:,} bytes"
        raise ValueError(
            f"the daemon takes graphs of up to {GRAPH_NODES:,} nodes and {GRAPH_BYTES:,} bytes, "
            f"but this has {found}: compile the function in parts"
        )


def tiles_in(
    memory: Array, shape: tuple[int, int], dtype: np.dtype[Any], quant: str | None, faint: int = 0
) -> Tiles:
    """A weight as it travels: its tiles, its scales, then that many faint values."""
    grid, (columns,) = Tiles.layout(shape, format_of(dtype, quant))
    size = math.prod(grid)
    scales_end = size + 4 * columns
    if scales_end + 12 * faint > memory.size:
        raise ValueError(f"a weight of shape {list(shape)} doesn't fit in {memory.size:,} bytes")
    scales = memory[size:scales_end].view(np.float32)
    values = memory[scales_end : scales_end + 12 * faint].view(np.int32).reshape(faint, 3)
    return Tiles(shape, dtype, quant, memory[:size].reshape(grid), scales, values)


def is_expected(error: Exception) -> bool:
    """Whether its class is one that crosses the socket."""
    return isinstance(error, tuple(_ERRORS.values()))


def failure(error: Exception) -> bytes:
    """The body of `FAILED`."""
    name = next(kind.__name__ for kind in type(error).__mro__ if kind in _ERRORS.values())
    return to_json({"error": name, "text": str(error)[:TEXT_CHARACTERS]})


def error_in(body: bytes) -> Exception:
    fields = from_json(body)
    return _ERRORS.get(fields["error"], errors.DeviceError)(fields["text"])
