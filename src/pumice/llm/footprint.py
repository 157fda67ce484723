"""Refuses a model that can't fit in memory, before the kernel has to kill something."""

from collections.abc import Mapping

import numpy as np

from pumice.driver.linux import LinuxSystem
from pumice.errors import OutOfMemoryError
from pumice.llm import calibration
from pumice.llm.engine.engine import FEWEST_STATES
from pumice.llm.folder import Folder
from pumice.llm.packs.matrices import expected_formats, matrix_forms
from pumice.llm.packs.pack import Pack
from pumice.models import Config
from pumice.nn.decoder import HEAD
from pumice.nn.loader import Loader
from pumice.quantize.choice import NARROW, WIDE, layer_weights, probe_tokens, sampling_share
from pumice.quantize.samples import batch_size, sequence_bytes
from pumice.runtime.device import Device, copies_held_by, memory_limit_of
from pumice.runtime.memory import available_memory
from pumice.runtime.packs.weights import packed_bytes

# For programs, scratch and the first page of keys and values: about what the smallest models take.
# A larger margin would refuse models that can run.
_MARGIN_BYTES = 64 << 20

_CACHE_BYTES = 1 << 30  # a quarter of the one window of addresses that must hold every page


def needed_memory(
    model: Folder | Config, quant: str, copies: int = 1, share: float | None = None
) -> int:
    return weight_memory(model, quant, copies, share) + _MARGIN_BYTES


def weight_memory(
    model: Folder | Config, quant: str, copies: int = 1, share: float | None = None
) -> int:
    """The embedding is held once, by this process, and the device holds `copies` of each matrix."""
    if isinstance(model, Folder):
        config, formats, kept = model.config, model.formats(quant, share), model.kept_formats(quant)
        embedding = sum(map(model.checkpoint.table_bytes, config.tensors.tables))
    else:  # a config doesn't say the embedding's type. Most have two bytes
        config, formats, kept = model, expected_formats(model.tensors, quant, share), {}
        embedding = 2 * config.vocab_size * config.hidden_size
    if quant == NARROW and config.tied_head and not kept:
        embedding = config.vocab_size * config.hidden_size  # it has the head's codes
    return _device_memory(config, formats, copies) + embedding


def _device_memory(config: Config, formats: Mapping[str, str], copies: int) -> int:
    forms = matrix_forms(config.tensors, formats, lambda name: np.dtype(np.float32))
    states = FEWEST_STATES * config.network(Loader()).geometry.state_size * 4
    return copies * packed_bytes(forms) + states


def cache_budget(device: Device, weight_bytes: int) -> int:
    """For a loaded model: a quarter of the memory that is left, up to a limit."""
    if (limit := memory_limit_of(device)) is not None:
        return min(_CACHE_BYTES, max(0, limit - weight_bytes) // 4)
    found = available_memory(LinuxSystem())
    return min(_CACHE_BYTES, found[0] // 4 // copies_held_by(device)) if found else _CACHE_BYTES


def require_memory(folder: Folder, quant: str, device: Device, share: float | None = None) -> None:
    # A daemon may hold these weights already, but counts them against each client's limit.
    if (limit := memory_limit_of(device)) is not None:
        if (needed := _device_memory(folder.config, folder.formats(quant, share), 1)) > limit:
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
    if (needed := needed_memory(folder, quant, copies, share)) <= available:
        return
    cure = "Stop other programs" if holder == "machine" else "Raise its limit (--memory)"
    cure += ", or choose a smaller model."
    if copies > 1 and needed_memory(folder, quant, 1, share) <= available:
        cure = "A strict emulator holds two copies: open it without strict."
    else:
        others = (WIDE,) if folder.recipe else (NARROW, WIDE)
        for other in others:  # the better one has the last word
            if (smaller := needed_memory(folder, other, copies)) <= available:
                how = "Packed again as" if isinstance(folder.checkpoint, Pack) else "As"
                cure = f"{how} {other} (--quant) it would fit, in {smaller / 1e6:.0f} MB."
    raise OutOfMemoryError(
        f"{folder.name} needs {needed / 1e6:.0f} MB of memory as {quant}, but this {holder} has "
        f"{available / 1e6:.0f} MB available. {cure}"
    )


def calibration_memory(folder: Folder, samples: bool, on_disk: bool = True) -> int:
    """The peak of rounding and, if the model writes its own `samples`, of that."""
    tensors, hidden = folder.config.tensors, folder.config.hidden_size
    tokens = calibration.SEQUENCES * calibration.LENGTH
    probes = len(tensors.joined) * probe_tokens(tensors)

    def floats(names: tuple[str, ...]) -> int:
        """The matrix and its copies, the moments of its inputs, and every sequence twice."""
        depth = tensors.matrices[names[0]][0]
        columns = sum(tensors.matrices[name][1] for name in names)
        return depth * (3 * columns + depth + 2 * tokens) + 2 * (tokens + probes) * (depth + hidden)

    peak = 4 * max(floats(names) for names in tensors.joined if HEAD not in names)
    peak += 0 if on_disk else layer_weights(tensors) // 2
    if samples:
        geometry = folder.decoder.network(Loader()).geometry
        cache = batch_size(geometry, calibration.SEQUENCES) * sequence_bytes(geometry)
        peak = max(peak, weight_memory(folder, NARROW, share=sampling_share(tensors)) + cache)
    return peak + _MARGIN_BYTES


def require_calibration_memory(
    folder: Folder, device: Device, samples: bool, on_disk: bool
) -> None:
    needed = calibration_memory(folder, samples, on_disk)
    found = available_memory(LinuxSystem(), not device.cores)
    if not found or needed <= found[0]:
        return
    cure = "Run `pumice pack` on a machine that has more, and copy the pack here."
    if (smaller := calibration_memory(folder, False, on_disk)) <= found[0]:
        cure = f"On a text of yours (--calibration FILE) it would fit, in {smaller / 1e6:.0f} MB."
    raise OutOfMemoryError(
        f"Calibrating {folder.name} needs {needed / 1e6:.0f} MB of memory, but this {found[1]} has "
        f"{found[0] / 1e6:.0f} MB available. {cure}"
    )
