"""Counts the work of a real training step on the emulator, and prices it for a board.

The rules and the rates are those of `pumice plan`. A pass of the CPU costs the bytes that it reads
at `host_rate`, or those that it writes if it reads none. MACs on the CPU come on top, at
`cpu_float_macs`. The CPU and the NPU get no credit for overlap.

pumice's kernels are counted from their arguments, and PyTorch's operators from its profiler.
"""

import ctypes
import math
import resource
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from pumice.compiler import timing
from pumice.compiler.tiles import Mark
from pumice.host.call import Call
from pumice.host.types import Precision
from pumice.runtime.device import backend_of, timeline

SYNC_US_PER_MB = 37
"""happyme531/open_rknpu2_lm_infer's time for invalidating fresh results. ork-driver's figures give
17 for untouched lines."""

DELTA_MACS_PER_US = 87e9 / 3.86e6
"""oRKLLM/ork-driver measures 3.86 s on a board's big cores for its DeltaNet's 174 GFLOP."""

DEVICE, PACKING, GATHERING = "The NPU", "Packing operands", "Gathering and checking sums"
KERNELS, PYTORCH, ADAMW = "pumice's other kernels", "PyTorch's operators", "AdamW"
PARTS = (DEVICE, PACKING, GATHERING, KERNELS, PYTORCH, ADAMW)


def _memory(address, count, dtype):
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer(ctypes.string_at(address, size), dtype)


def _size(code):
    return Precision(code).dtype.itemsize


def _check(a):
    """It reads the results that a faint value may have spoilt, a cache line at least."""
    rows, columns = (
        _memory(marks, count if marks else 0, np.uint8) & Mark.FAINT != 0
        for marks, count in ((a.row_marks, a.rows), (a.column_marks, a.columns))
    )
    lines = len(set(np.flatnonzero(columns) // 16))
    return int(4 * rows.sum() * a.columns + 64 * (a.rows - rows.sum()) * lines)


def _in_passes(a):
    """M, K and N of a product that its check has sent the slow way."""
    check = int(_memory(a.passes, 5, np.int64)[3])
    return _memory(check, 3, np.int64).tolist()


def _bands(a):
    rows, depth, columns = _in_passes(a)
    return 4 * depth * (rows + columns)


def _delta(a):
    """A chunk of 32 tokens multiplies the state, or a triangle of its own keys or values.

    In NEON's tiles, a triangular result takes 3/4 of a square's MACs, and a triangular factor 9/16.
    """
    tokens, state = a.batch * a.tokens, a.key_dim * a.value_dim
    read = 2 * a.key_heads * a.key_dim + a.heads * a.value_dim
    states, keys, values = 3, 2 * 3 / 4, 2 * 9 / 16
    if hasattr(a, "d_out"):
        read += a.heads * (2 * a.value_dim + state / 128)  # the gradient and the trail
        states, keys, values = 6 + 3 / 4, keys + 1 + 2 * 9 / 16, values + 2 * 3 / 4
    macs = states * state + 32 * (keys * a.key_dim + values * a.value_dim + 32 / 2)
    return 4 * tokens * read, tokens * a.heads * macs


def _visible(a):
    return 4 * a.matrices * int(np.minimum(a.width, a.start + 1 + np.arange(a.rows)).sum())


def _convolution(a, inputs, products):
    values = a.batch * a.tokens * a.channels
    return 4 * inputs * values, products * a.taps * values


# For each kernel: its part of the step, and the bytes that a call reads, or those and its MACs.
# None stands for the compiler's own count.
_KERNELS = {
    "fingerprint": (PACKING, lambda a: a.size),
    "measure": (PACKING, lambda a: a.depth * a.columns * _size(a.x_type)),
    "tile": (PACKING, lambda a: a.depth * a.columns * _size(a.x_type)),
    "pack": (PACKING, lambda a: a.depth * a.columns * _size(a.x_type)),
    "stage": (PACKING, None),
    "gather": (GATHERING, None),
    "check_product": (GATHERING, _check),
    "take_bands": (GATHERING, _bands),
    "add_pass": (GATHERING, lambda a: 8 * math.prod(_in_passes(a)[::2])),
    "causal_softmax": (KERNELS, _visible),
    "causal_softmax_backward": (KERNELS, lambda a: 2 * _visible(a)),
    "rms_norm": (KERNELS, lambda a: 4 * a.rows * a.width * (2 if a.gate else 1)),
    "rms_norm_backward": (KERNELS, lambda a: 4 * a.rows * a.width * (3 if a.gate else 2)),
    "swiglu": (KERNELS, lambda a: 8 * a.rows * a.width),
    "swiglu_backward": (KERNELS, lambda a: 12 * a.count),
    "causal_conv": (KERNELS, lambda a: _convolution(a, 1, 1)),
    "causal_conv_backward": (KERNELS, lambda a: _convolution(a, 2, 3)),
    "delta_rule": (KERNELS, _delta),
    "delta_rule_backward": (KERNELS, _delta),
    "cross_entropy_scan": (KERNELS, lambda a: 4 * a.rows * a.columns),
    "cross_entropy_carry": (KERNELS, lambda a: 8 * a.rows * a.width),
    "cross_entropy_gradient": (KERNELS, lambda a: 4 * a.rows * a.columns),
}
_DRIVER_CALLS = ("gated_ioctl", "rknpu_job", "rocket_job", "rocket_drain")

_TYPE_SIZES = {"double": 8, "long int": 8, "bool": 1, "c10::BFloat16": 2, "c10::Half": 2}
# These touch no values, or leave that to another operator.
_FREE = ("empty", "empty_strided", "resize_", "set_", "_local_scalar_dense", "zero_")


@cache
def _does_work(name):
    """Whether an operator has a loop of its own, and isn't a view or made of other operators."""
    space, _, name = name.partition("::")
    if space != "aten" or name in _FREE:
        return False
    packet = getattr(torch.ops.aten, name)
    forms = [getattr(packet, form) for form in packet.overloads()]
    forms = [form for form in forms if torch._C._dispatch_has_kernel(form.name())]
    has_loop = name == "copy_" or any(form.has_kernel_for_dispatch_key("CPU") for form in forms)
    return has_loop and not any(form.is_view for form in forms)


def _operator_work(event):
    """The bytes that one of PyTorch's operators reads, and its MACs."""
    name, shapes, sizes = event.name().removeprefix("aten::"), event.structured_input_shapes(), []
    for shape, kind in zip(shapes, event.dtypes(), strict=True):
        tensors = shape if kind == "TensorList" else [shape] if shape else []
        sizes.append(sum(map(math.prod, tensors)) * _TYPE_SIZES.get(kind, 4))
    if name in ("index_add_", "scatter_add_"):
        return 2 * sizes[3], 0
    if name == "copy_":
        return sizes[1] or sizes[0], 0
    if name == "index_select":
        return sizes[0] // shapes[0][event.concrete_inputs()[1]] * math.prod(shapes[2]), 0
    if name == "index":  # the profiler doesn't record the indices, so all of the tensor counts
        return sizes[0], 0
    return sum(sizes), math.prod(shapes[0]) * shapes[1][-1] if name in ("mm", "bmm") else 0


@dataclass
class Work:
    calls: int = 0
    read: int = 0
    macs: int = 0
    here: float = 0
    """Seconds on this machine."""


class StepPrice:
    """Counts all that happens inside `counting`. The device must be an emulator."""

    def __init__(self, device):
        self._device = device
        self.profile = timing.profile(device._machine.settings.driver)
        self.work = defaultdict(Work)
        self.device_seconds = 0.0
        self.bytes_synced = self.fresh_bytes = 0
        self.missed = 0
        """Calls that the timeline had no room for, since a program ran some steps repeatedly."""

    def _add(self, part, name, counts, seconds):
        read, macs = counts if isinstance(counts, tuple) else (counts, 0)
        work = self.work[part, name]
        work.calls, work.read, work.macs = work.calls + 1, work.read + read, work.macs + macs
        work.here += seconds

    def _add_kernel(self, call, seconds):
        name = call.kernel.name
        if name not in _DRIVER_CALLS:
            part, count = _KERNELS[name]  # a kernel that has no price here ends the benchmark
            fields = SimpleNamespace(**dict(zip(call.kernel.slots, call.fields, strict=True)))
            self._add(part, name, count(fields) if count else call.traffic.read, seconds)

    def _add_program(self, before, events):
        """A program takes its busiest core's modelled time, with a cost for each submit."""
        after = self._device._machine.counters
        if busy := [b - a for a, b in zip(before.seconds, after.seconds, strict=True) if b > a]:
            submits = (after.submits - before.submits) / len(busy)
            self.device_seconds += max(busy) + submits * self.profile.submit_us / 1e6
        for event in events:
            self._add_kernel(event.call, (event.end - event.start) / 1e9)

    @contextmanager
    def counting(self):
        device, run_call = self._device, Call.run
        executor = backend_of(device).executor
        run_program = executor.run

        def counted_program(*arguments):
            before = device._machine.counters
            with timeline(device) as events:
                run_program(*arguments)
            self._add_program(before, events)
            self.missed += executor._report.event_count - len(events)

        def counted_call(call):
            start = time.perf_counter()
            run_call(call)
            self._add_kernel(call, time.perf_counter() - start)

        synced, faults = device.stats.bytes_synced, _page_faults()
        with (
            patch.object(executor, "run", counted_program),
            patch.object(Call, "run", counted_call),
            torch.autograd.profiler.profile(record_shapes=True) as profiler,
        ):
            yield
            self.fresh_bytes += (_page_faults() - faults) * resource.getpagesize()
        self.bytes_synced += device.stats.bytes_synced - synced
        for event in profiler.kineto_results.events():
            if _does_work(name := event.name()):
                part = ADAMW if "adam" in name else PYTORCH
                self._add(part, name, _operator_work(event), event.duration_ns() / 1e9)

    def seconds(self, work):
        return (work.read / self.profile.host_rate + work.macs / self.profile.cpu_float_macs) / 1e6

    def parts(self):
        """Each part's predicted seconds."""
        found = dict.fromkeys(PARTS, 0.0) | {DEVICE: self.device_seconds}
        for (part, _), work in self.work.items():
            found[part] += self.seconds(work)
        return found

    def table(self, detailed=False):
        lines = ["| Part | GB read | CPU GMACs | Seconds |", "| --- | --: | --: | --: |"]
        for part, seconds in self.parts().items():
            own = {name: work for (kind, name), work in self.work.items() if kind == part}
            read, macs = (sum(vars(x)[key] for x in own.values()) / 1e9 for key in ("read", "macs"))
            lines.append(f"| {part} | {read:.1f} | {macs:.0f} | {seconds:.2f} |")
            for name, work in sorted(own.items(), key=lambda item: -self.seconds(item[1])):
                if detailed and max(self.seconds(work), work.here) > 0.002:
                    title = f"- {name}: {work.calls:,} calls, {work.here:.2f} s measured here"
                    counts = f"{work.read / 1e9:.2f} | {work.macs / 1e9:.0f}"
                    lines.append(f"| {title} | {counts} | {self.seconds(work):.2f} |")
        total, syncs = sum(self.parts().values()), self.bytes_synced * SYNC_US_PER_MB / 1e12
        fresh = self.seconds(Work(read=self.fresh_bytes))
        delta = [work for (_, name), work in self.work.items() if name.startswith("delta")]
        slower = sum(work.macs / DELTA_MACS_PER_US / 1e6 - self.seconds(work) for work in delta)
        lines += [
            f"| **The whole step** | | | **{total:.2f}** |",
            f"| If DeltaNet runs at ork-driver's rate | | | {slower:+.2f} |",
            f"| If syncing {self.bytes_synced / 1e9:.1f} GB comes on top | | | +{syncs:.2f} |",
            f"| If clearing {self.fresh_bytes / 1e9:.1f} GB of new pages does | | | +{fresh:.2f} |",
        ]
        if self.missed:
            lines.append(f"\nThis is too low: {self.missed} repeated calls were not counted.")
        return "\n".join(lines)


def _page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
