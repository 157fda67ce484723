"""The server's side of Frigate's ZeroMQ detector (`frigate/detectors/plugins/zmq_ipc.py`).

A request starts with a frame of JSON. Frigate first asks whether the server has its model, and
offers the file if not. Then it sends pictures, and expects 20 rows for each.
"""

import hashlib
import json
import math
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import zmq

from pumice.errors import PumiceError
from pumice.host.types import Array
from pumice.onnx.detect.detector import Detector

_ROWS = 20
_LONGEST_HEADER = 4096
_MOST_COMPLAINTS = 100  # different ones that are remembered, so that each is made once


class Server:
    """It runs only its own model. Nothing that a client sends is stored, or used as a path."""

    def __init__(self, detector: Detector, model: Path, complain: Callable[[str], None]) -> None:
        self._detector, self._name, self._complain = detector, model.name, complain
        data = model.read_bytes()
        self._digest = hashlib.sha256(data).digest()
        self.longest_frame = max(len(data), 12 * math.prod(detector.size), 64 << 20)
        self._complaints: set[str] = set()

    def answer(self, frames: Sequence[bytes]) -> bytes:
        """Frigate logs a reply that isn't 20 rows, and takes it for a picture without objects."""
        try:
            header = json.loads(frames[0]) if len(frames[0]) <= _LONGEST_HEADER else None
            if not isinstance(header, dict):
                raise ValueError("a request must start with a small JSON object")
            if header.get("model_request") or header.get("model_data"):
                return json.dumps(self._handshake(header, frames[1:])).encode()
            return self._rows(self._pixels(header, frames[1:])).tobytes()
        except (ValueError, RecursionError, PumiceError) as error:
            self._once(f"A request failed: {error}")
            return b'{"error": "see the log of pumice detect"}'

    def _once(self, message: str) -> None:
        if message not in self._complaints:
            self._complain(message)
        if len(self._complaints) == _MOST_COMPLAINTS:
            self._complaints.clear()
        self._complaints.add(message)

    def _handshake(self, header: dict[str, Any], rest: Sequence[bytes]) -> dict[str, bool]:
        name = str(header.get("model_name"))[:200]
        if header.get("model_request"):
            if name != self._name:
                self._once(f"Frigate asks for {name!r}, which must be a copy of {self._name}.")
            return dict.fromkeys(("model_available", "model_loaded"), name == self._name)
        is_ours = [hashlib.sha256(data).digest() for data in rest] == [self._digest]
        if not is_ours:
            self._once(f"Refused {name!r}: set Frigate's model path to a copy of {self._name}.")
        return dict.fromkeys(("model_saved", "model_loaded"), is_ours)

    def _pixels(self, header: dict[str, Any], rest: Sequence[bytes]) -> Array:
        (height, width), shape = self._detector.size, header.get("shape")
        if shape not in ([1, height, width, 3], [1, 3, height, width]):
            raise ValueError(
                f"a picture has the shape {str(shape)[:40]}. In Frigate's model, set "
                f"width: {width}, height: {height}, and input_tensor: nchw or nhwc"
            )
        if header.get("dtype") not in ("uint8", "float32") or len(rest) != 1:
            raise ValueError("a picture is one frame of uint8 or float32")
        values = np.frombuffer(rest[0], header["dtype"])
        if values.dtype == np.float32 and self._detector.layout != "yolox" and values.max() > 1:
            raise ValueError("the model takes pixels from 0 to 1: set input_dtype: float")
        if shape[1] == 3:
            return values.reshape(3, height, width).transpose(1, 2, 0)
        return values.reshape(height, width, 3)

    def _rows(self, pixels: Array) -> Array:
        """Class, score, top, left, bottom and right, as shares of the picture. Zeros fill it."""
        found, rows = self._detector.find(pixels, _ROWS), np.zeros((_ROWS, 6), np.float32)
        boxes = (found.boxes[:, [1, 0, 3, 2]] / np.tile(self._detector.size, 2)).clip(0, 1)
        rows[: len(boxes)] = np.column_stack([found.classes, found.scores, boxes])
        return rows


def _require_free(path: Path) -> None:
    """ZeroMQ would delete whatever is there, even another server's socket."""
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe, suppress(ConnectionRefusedError):
            probe.connect(str(path))
            raise ValueError(f"another program listens at {path}: stop it first")
    elif path.exists() or path.is_symlink():
        raise ValueError(f"{path} exists and is no socket: choose another --endpoint")


@contextmanager
def listening(endpoint: str, longest_frame: int) -> Iterator["zmq.Socket[bytes]"]:
    scheme, _, place = endpoint.partition("://")
    if scheme not in ("tcp", "ipc"):
        raise ValueError(f"--endpoint is tcp://ADDRESS:PORT or ipc://PATH, not {endpoint!r}")
    if scheme == "ipc":
        _require_free(Path(place))
    with zmq.Context() as context, context.socket(zmq.REP) as replies:
        replies.setsockopt(zmq.LINGER, 0)
        replies.setsockopt(zmq.MAXMSGSIZE, longest_frame)
        replies.setsockopt(zmq.RCVHWM, 2)
        try:
            replies.bind(endpoint.replace("//localhost:", "//127.0.0.1:"))
        except zmq.ZMQError as error:
            raise ValueError(
                f"can't listen at {endpoint}: {zmq.strerror(error.errno or 0)}"
            ) from None
        yield replies
