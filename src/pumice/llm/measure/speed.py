"""Measures a loaded model's prefill and decoding, from token ids to logits."""

import itertools
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pumice.errors import DeviceError
from pumice.host.executor import Event
from pumice.host.types import Floats
from pumice.llm.model import Model, engine_of
from pumice.runtime.device import timeline

DECODED = 32
"""The tokens over which decoding is timed."""

_CHECKED = 16
_TOLERANCE = 0.2  # rounding to int8 turns the last bits in which devices differ into whole steps


class Speeds(NamedTuple):
    """Tokens per second."""

    prefill: float
    decode: float
    logits: Floats
    runs: dict[str, list[Event]]


def _ids(model: Model, count: int) -> list[int]:
    text = model.encode(Path(__file__).with_name("sample.txt").read_text("utf-8"))
    return list(itertools.islice(itertools.cycle(text), count))


def measure(model: Model, prompt: int, context: int, *, traced: bool) -> Speeds:
    """Each phase runs once untimed, which compiles it."""
    ids, engine, runs = _ids(model, max(prompt, context + DECODED)), engine_of(model), {}

    def prefill(count: int) -> float:
        engine.forget()
        start = time.perf_counter()
        engine.prefill(ids[:count])
        return time.perf_counter() - start

    def decode(count: int) -> float:
        engine.forget()
        engine.prefill(ids[:context])
        start = time.perf_counter()
        for step in range(count):
            engine.decode(ids[: context + step + 1])
        return time.perf_counter() - start

    prefill(prompt)
    decode(1)
    speeds = (prompt / prefill(prompt), DECODED / decode(DECODED))
    if traced:
        with timeline(model.device) as runs["prefill"]:
            prefill(prompt)
        engine.forget()
        engine.prefill(ids[:context])
        with timeline(model.device) as runs["one decoded token"]:
            engine.decode(ids[: context + 1])
    return Speeds(*speeds, model.logits(ids[:_CHECKED]), runs)


def verify(logits: Floats, on_cpu: Floats) -> float:
    """The relative error of the NPU's logits. Those of the wrong positions must not pass."""
    logits, on_cpu = (x - x.mean(axis=1, keepdims=True) for x in (logits, on_cpu))
    error, control = (
        float(np.linalg.norm(x - on_cpu) / np.linalg.norm(on_cpu))
        for x in (logits, np.roll(logits, 1, axis=0))
    )
    if not error <= _TOLERANCE:
        raise DeviceError(f"the logits differ from the CPU's by {error:.2g}: run `pumice selftest`")
    if control <= _TOLERANCE:
        raise DeviceError("the logits hardly vary, so they check nothing: run `pumice verify`")
    return error
