"""Rotary position angles, with the ways in which models stretch them over longer contexts.

Frequencies and angles are rounded to float32, because models are trained with that rounding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pumice.host.types import Floats
from pumice.store.settings import Settings


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Floats
    magnitude: float = 1.0
    # The context that the stretching gives, where a config's own length may not reflect it.
    stretched_context: int = 0

    def cos_sin(self, start: int, count: int) -> tuple[Floats, Floats]:
        """Two [count, pairs] tables, for the positions from `start` on."""
        positions = np.arange(start, start + count, dtype=np.float32)
        angles = positions[:, None] * self.frequencies
        magnitude = np.float32(self.magnitude)
        return np.cos(angles) * magnitude, np.sin(angles) * magnitude


def read_rope(config: Settings, head_dim: int, partial: bool = False) -> Rope:
    """Reads both spellings: `rope_theta` with `rope_scaling`, and `rope_parameters`.

    `partial` says that the architecture can turn just the start of each head.
    """
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    context = config.count("max_position_embeddings")
    rope = config.section(key).with_defaults(
        rope_theta=config.number("rope_theta", 10000.0),
        partial_rotary_factor=config.number("partial_rotary_factor", 1.0),
        original_max_position_embeddings=config.count("original_max_position_embeddings", context),
    )
    kind = rope.word("rope_type", rope.word("type", "default"))
    if kind not in _KINDS:
        raise rope.refusal(f"RoPE type '{kind}' is not supported, only {', '.join(_KINDS)}.")
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise rope.refusal("RoPE settings that differ between layers are not supported.")
    share = rope.number("partial_rotary_factor")
    turned = int(head_dim * share)
    if not partial and (share != 1 or head_dim % 2):
        raise rope.refusal("RoPE must cover the whole head, whose size must be even.")
    if turned % 2 or not 0 < turned <= head_dim:
        raise rope.refusal("'partial_rotary_factor' must give an even part of the head.")
    if rope.number("rope_theta") <= 1:
        raise rope.refusal("'rope_theta' must be greater than 1.")
    exponents = np.arange(0, turned, 2, dtype=np.float32) / np.float32(turned)
    periods = (rope.number("rope_theta") ** exponents.astype(np.float64)).astype(np.float32)
    return _KINDS[kind](np.reciprocal(periods), rope)


def _plain(frequencies: Floats, rope: Settings) -> Rope:
    return Rope(frequencies)


def _linear(frequencies: Floats, rope: Settings) -> Rope:
    return Rope(frequencies / np.float32(rope.number("factor")))


def _llama3(frequencies: Floats, rope: Settings) -> Rope:
    """Slows the pairs that turn only a few times within the original context."""
    turns = frequencies * rope.count("original_max_position_embeddings") / (2 * math.pi)
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    slowed = 1 - _ramp(turns, few, many)
    return Rope(_slow_down(frequencies, rope.number("factor"), slowed))


def _per_pair(frequencies: Floats, rope: Settings) -> Rope:
    """Slows each pair by a factor of its own. A GGUF file stores Llama 3's stretching so."""
    factors = rope.items("factors", float)
    if len(factors) != len(frequencies) or not all(factor > 0 for factor in factors):
        raise rope.refusal(f"RoPE needs {len(frequencies)} positive factors, one for each pair.")
    return Rope(frequencies / np.array(factors, np.float32))


def _yarn(frequencies: Floats, rope: Settings) -> Rope:
    """Peng et al., "YaRN" (2023): a ramp over the pairs, and sharper attention."""
    factor = rope.number("factor")
    original = rope.count("original_max_position_embeddings")
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times), rope.number("rope_theta"))

    first = pair_that_turns(rope.number("beta_fast", 32))
    last = pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    slowed = _ramp(np.arange(pairs, dtype=np.float32), max(first, 0), min(last, 2 * pairs - 1))
    return Rope(
        _slow_down(frequencies, factor, slowed), _yarn_magnitude(rope), int(original * factor)
    )


def _yarn_magnitude(rope: Settings) -> float:
    growth = 0.1 * math.log(max(rope.number("factor"), 1))
    magnitude = 1 + growth
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        magnitude = 1 + growth * rope.number("mscale")
        magnitude /= 1 + growth * rope.number("mscale_all_dim")
    return rope.number("attention_factor", magnitude)


def _ramp(values: NDArray[np.floating], start: float, end: float) -> Floats:
    """0 up to `start`, 1 from `end` on, and linear between."""
    return np.clip((values - start) / ((end - start) or 1e-3), 0, 1).astype(np.float32)


def _slow_down(frequencies: Floats, factor: float, share: NDArray[np.floating]) -> Floats:
    return (frequencies / factor * share + frequencies * (1 - share)).astype(np.float32)


_KINDS: dict[str, Callable[[Floats, Settings], Rope]] = {
    "default": _plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "per_pair": _per_pair,
}
