"""Products of PyTorch tensors on a device, and the weights that stay on it between them.

Nobody says in advance how much fits. A weight stays resident until the device runs out of memory,
and from then on is streamed: packed piece by piece within each product, as any other operand is.
"""

import gc
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from pumice.errors import OutOfMemoryError
from pumice.host.call import Call
from pumice.host.sizes import round_up
from pumice.host.types import Array
from pumice.runtime.device import Device
from pumice.runtime.opening import default_device, open_device
from pumice.runtime.weight import Weight


def as_array(tensor: Tensor) -> Array:
    """The same memory, as NumPy sees it."""
    tensor = tensor.detach().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return tensor.numpy()


def bucket(size: int) -> int:
    """One of four sizes in each octave. A program is compiled for each shape that it meets."""
    octave = 1 << max(size - 1, 0).bit_length()
    return min(octave, round_up(size, max(16, octave // 8)))


def padded(tensor: Tensor) -> Tensor:
    """A dense copy with rows of zeros up to a bucket, unless the tensor is that already."""
    missing = bucket(tensor.shape[-2]) - tensor.shape[-2]
    if missing:
        tensor = torch.nn.functional.pad(tensor, (0, 0, 0, missing))
    return tensor.contiguous()


class Fingerprint(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    digest: int


_known: ContextVar[dict[object, tuple[Tensor, Fingerprint]] | None]
_known = ContextVar("known", default=None)


def fingerprint(weight: Tensor) -> Fingerprint:
    """Tells a weight's values from others.

    It reads all of them, since writes through `.data` or NumPy leave no other trace.
    """
    known = _known.get()
    if known is None or not isinstance(weight, torch.nn.Parameter) or weight.is_inference():
        return _read(weight)
    key = (id(weight), weight.data_ptr(), weight._version)
    if key not in known:
        known[key] = (weight, _read(weight))  # holding the weight keeps its id from being reused
    return known[key][1]


def _read(weight: Tensor) -> Fingerprint:
    values, digest = as_array(weight.contiguous()), np.zeros(1, np.uint64)
    Call("fingerprint", x=values, size=values.nbytes, out=digest).run()
    return Fingerprint(values.shape, weight.dtype, int(digest[0]))


@contextmanager
def reading_weights_once() -> Iterator[None]:
    """For decoding, where reading a weight takes longer than multiplying by it."""
    token = _known.set({})
    try:
        yield
    finally:
        _known.reset(token)


class Packing:
    """A layer's weight in one orientation, as the device holds it."""

    def __init__(self) -> None:
        self.weight: Weight | None = None
        self.holds: Fingerprint | None = None
        self.streamed = False


class Engine:
    """What all the offloaded layers on one device share."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._lock = threading.RLock()
        self._packings: weakref.WeakKeyDictionary[Packing, None] = weakref.WeakKeyDictionary()

    def __deepcopy__(self, memo: object) -> "Engine":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is unpickled runs on the default device of that process."""
        return engine_for, (None,)

    def product(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        """`a @ b` in float32, for matrices or equal batches of them."""
        with self._lock:
            return self._multiply(a, b, None, out)

    def weight_product(
        self, a: Tensor, b: Tensor, packing: Packing, state: Fingerprint, out: Tensor | None = None
    ) -> Tensor:
        """`a @ b` for a weight whose fingerprint is `state`. It is packed again if that is new."""
        with self._lock:
            if packing.holds != state and not packing.streamed:
                self._pack(b, packing, state)
            return self._multiply(a, b, packing, out)

    def _pack(self, b: Tensor, packing: Packing, state: Fingerprint) -> None:
        packing.holds = None
        if packing.weight and packing.weight.shape == b.shape:
            packing.weight.update(as_array(b))
        else:
            packing.weight = None
            packing.weight = self._new_weight(b) or self._new_weight(b, collect=True)
        if packing.weight:
            packing.holds = state
            self._packings[packing] = None
        else:
            self._stream(packing)

    def _new_weight(self, b: Tensor, collect: bool = False) -> Weight | None:
        # Only the collector frees a dropped model. One pass is enough to find the device full.
        if collect and not self._is_full():
            gc.collect()
        try:
            # Training needs the board's memory more than further windows do.
            return self.device.pack(as_array(b), quant="f16", spread=False)
        except OutOfMemoryError:
            return None

    def _is_full(self) -> bool:
        return any(packing.streamed for packing in self._packings)

    def _stream(self, packing: Packing) -> None:
        packing.weight, packing.holds, packing.streamed = None, None, True
        self._packings[packing] = None

    def _multiply(
        self, a: Tensor, b: Tensor, packing: Packing | None, out: Tensor | None = None
    ) -> Tensor:
        if out is None:
            out = a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=torch.float32)
        evictions = 1
        while True:
            try:
                self.device.matmul(*_operands(a, b, packing), out=as_array(out))
                return out
            except OutOfMemoryError:
                newest = [other for other in self._packings if other.weight][-evictions:]
                if not newest:
                    raise
            for other in newest:
                self._stream(other)
            evictions *= 2


def _operands(a: Tensor, b: Tensor, packing: Packing | None) -> tuple[Array, Weight | Array]:
    if packing and packing.weight:
        return as_array(a), packing.weight
    # The device scales both into fp16, unless B is fp16 already or both are bfloat16.
    if b.dtype == torch.float16 or (a.dtype == b.dtype and b.numel() <= a.numel()):
        b = b.float()
    return as_array(a.float() if a.dtype == b.dtype else a), as_array(b)


_engines: weakref.WeakValueDictionary[Device, Engine] = weakref.WeakValueDictionary()


def engine_for(device: Device | str | None) -> Engine:
    """A device that is opened here by name closes when its last layer goes."""
    if isinstance(device, str):
        opened = open_device(device)
        engine = _engines[opened] = Engine(opened)
        weakref.finalize(engine, opened.close)
        return engine
    if device is None:
        device = default_device()
    if not isinstance(device, Device):
        raise TypeError(f"device is a pumice.Device or its name, not {device!r}")
    return _engines.setdefault(device, Engine(device))
