"""The open Python stack for the Rockchip RK3588 NPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pumice.errors import (
    ContextOverflowError,
    DeviceError,
    EmulatorError,
    HazardError,
    ModelError,
    NoDeviceError,
    OutOfMemoryError,
    PackError,
    PlacementError,
    PumiceError,
    TraceError,
)
from pumice.version import VERSION as __version__  # noqa: F401

if TYPE_CHECKING:
    from pumice import llm, ops
    from pumice import onnx as onnx
    from pumice import torch as torch
    from pumice.runtime.arrays import DeviceArray
    from pumice.runtime.compiled import Compiled
    from pumice.runtime.device import Device
    from pumice.runtime.kv_cache import KVCache
    from pumice.runtime.opening import matmul
    from pumice.runtime.opening import open_device as open
    from pumice.runtime.packs.weights import load_weights, save_weights
    from pumice.runtime.site import Stats
    from pumice.runtime.weight import Weight

__all__ = [
    "Compiled",
    "ContextOverflowError",
    "Device",
    "DeviceArray",
    "DeviceError",
    "EmulatorError",
    "HazardError",
    "KVCache",
    "ModelError",
    "NoDeviceError",
    "OutOfMemoryError",
    "PackError",
    "PlacementError",
    "PumiceError",
    "Stats",
    "TraceError",
    "Weight",
    "llm",
    "load_weights",
    "matmul",
    "open",
    "ops",
    "save_weights",
]

# These load on first use, so that a command starts without NumPy.
_LAZY = {
    "Compiled": "runtime.compiled:Compiled",
    "Device": "runtime.device:Device",
    "DeviceArray": "runtime.arrays:DeviceArray",
    "KVCache": "runtime.kv_cache:KVCache",
    "Stats": "runtime.site:Stats",
    "Weight": "runtime.weight:Weight",
    "llm": "llm",
    "load_weights": "runtime.packs.weights:load_weights",
    "matmul": "runtime.opening:matmul",
    "onnx": "onnx",  # an extra, as torch is
    "open": "runtime.opening:open_device",
    "ops": "ops",
    "save_weights": "runtime.packs.weights:save_weights",
    "torch": "torch",  # not in __all__: it is an extra, and would hide PyTorch from `import *`
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'pumice' has no attribute {name!r}")
    module, _, attribute = _LAZY[name].partition(":")
    found = import_module(f"pumice.{module}")
    globals()[name] = value = getattr(found, attribute) if attribute else found
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
