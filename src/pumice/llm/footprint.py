"""Refuses a model that can't fit in memory, before the kernel has to kill something."""

import numpy as np

from pumice.driver.linux import LinuxSystem
from pumice.errors import OutOfMemoryError
from pumice.llm.engine.engine import FEWEST_STATES
from pumice.llm.folder import Folder
from pumice.llm.packs.matrices import matrix_forms
from pumice.llm.packs.pack import Pack
from pumice.nn.decoder import EMBEDDING, DecoderConfig
from pumice.nn.loader import Loader
from pumice.runtime.device import Device, copies_held_by, memory_limit_of
from pumice.runtime.memory import available_memory
from pumice.runtime.packs.weights import packed_bytes

# For programs, scratch and the first page of keys and values: about what the smallest models take.
# A larger margin would refuse models that can run.
_MARGIN_BYTES = 64 << 20

_CACHE_BYTES = 1 << 30  # a quarter of the one window of addresses that must hold every page


def needed_memory(folder: Folder, quant: str, copies: int = 1) -> int:
    return weight_memory(folder, quant, copies) + _MARGIN_BYTES


def weight_memory(folder: Folder, quant: str, copies: int = 1) -> int:
    """The embedding is held once, by this process, and the device holds `copies` of each matrix."""
    embedding = folder.checkpoint.table_bytes(EMBEDDING)
    return _device_memory(folder.config, quant, copies) + embedding


def _device_memory(config: DecoderConfig, quant: str, copies: int = 1) -> int:
    forms = matrix_forms(config.tensors, quant, lambda name: np.dtype(np.float32))
    return (
        copies * packed_bytes(forms)
        + FEWEST_STATES * config.network(Loader()).geometry.state_size * 4
    )


def cache_budget(device: Device, weight_bytes: int) -> int:
    """For a loaded model: a quarter of the memory that is left, up to a limit."""
    if (limit := memory_limit_of(device)) is not None:
        return min(_CACHE_BYTES, max(0, limit - weight_bytes) // 4)
    found = available_memory(LinuxSystem())
    return min(_CACHE_BYTES, found[0] // 4 // copies_held_by(device)) if found else _CACHE_BYTES


def require_memory(folder: Folder, quant: str, device: Device) -> None:
    # A daemon may hold these weights already, but counts them against each client's limit.
    if (limit := memory_limit_of(device)) is not None:
        if (needed := _device_memory(folder.config, quant)) > limit:
            raise OutOfMemoryError(
                f"{folder.name} needs {needed / 1e6:.0f} MB of memory as {quant}, but the daemon "
                f"allows each client {limit / 1e6:.0f} MB. Raise `pumice daemon --client-memory`."
            )
        return
    swappable = device.emulated or not device.cores
    if not (found := available_memory(LinuxSystem(), swappable)):
        return
    available, holder = found
    copies = copies_held_by(device)
    if (needed := needed_memory(folder, quant, copies)) <= available:
        return
    cure = "Stop other programs" if holder == "machine" else "Raise its limit (--memory)"
    cure += ", or choose a smaller model."
    if copies > 1 and needed_memory(folder, quant) <= available:
        cure = "A strict emulator holds two copies: open it without strict."
    elif (smaller := needed_memory(folder, "w8a8", copies)) <= available:
        how = "Packed again as" if isinstance(folder.checkpoint, Pack) else "As"
        cure = f"{how} w8a8 (--quant) it would fit, in {smaller / 1e6:.0f} MB."
    raise OutOfMemoryError(
        f"{folder.name} needs {needed / 1e6:.0f} MB of memory as {quant}, but this {holder} has "
        f"{available / 1e6:.0f} MB available. {cure}"
    )
