"""Rotary position angles, with the ways in which models stretch them over longer contexts.

Frequencies and angles are rounded to float32, because models are trained with that rounding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pumice.errors import ModelError
from pumice.graph.node import Tensor
from pumice.host.types import Array, Floats
from pumice.store.settings import Settings


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Floats
    magnitude: float = 1.0
    # The context that the stretching gives, where a config's own length may not reflect it.
    stretched_context: int = 0
    turning_point: int = 0
    """If not 0, a sequence that grows longer than this must be computed again from its start."""

    def cos_sin(self, start: int, count: int, prompt: int | None = None) -> tuple[Floats, Floats]:
        """Two [count, pairs] tables, for the positions from `start` on.

        `prompt` is the length of the sequence's prompt, which by default ends with these positions.
        """
        positions = np.arange(start, start + count)
        lengths = np.maximum(positions + 1, start + count if prompt is None else prompt)
        angles = positions.astype(np.float32)[:, None] * self.frequencies_at(lengths[:, None])
        magnitude = np.float32(self.magnitude)
        return np.cos(angles) * magnitude, np.sin(angles) * magnitude

    def frequencies_at(self, lengths: Array) -> Floats:
        """Those of tokens that are computed while their sequences have these lengths."""
        return self.frequencies

    def stretch(self, prompt: int) -> object:
        """Two prompts turn their tokens by the same angles only if this is equal."""
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class _Long(Rope):
    """Ding et al., "LongRoPE" (2024): sequences past the turning point have other frequencies."""

    long_frequencies: Floats

    def frequencies_at(self, lengths: Array) -> Floats:
        return np.where(lengths > self.turning_point, self.long_frequencies, self.frequencies)

    def stretch(self, prompt: int) -> object:
        return prompt > self.turning_point


@dataclass(frozen=True, eq=False, kw_only=True)
class _Dynamic(Rope):
    """The base grows with a sequence past the original context. Earlier keys stay as they are."""

    original: int
    factor: float

    def frequencies_at(self, lengths: Array) -> Floats:
        growth = 1 + self.factor * np.maximum(lengths / self.original - 1, 0)
        slowed: Array = self.frequencies / growth ** np.linspace(0, 1, len(self.frequencies))
        return slowed.astype(np.float32)

    def stretch(self, prompt: int) -> object:
        return max(prompt, self.original)


@dataclass(frozen=True, eq=False, kw_only=True)
class RopePair(Rope):
    """The tables of two kinds of RoPE side by side, for a model that uses both."""

    first: Rope
    second: Rope

    @staticmethod
    def of(first: Rope, second: Rope) -> "RopePair":
        if len({first.turning_point, second.turning_point} - {0}) > 1:
            raise ModelError("config.json has two kinds of LongRoPE, which is not supported.")
        return RopePair(
            np.concatenate([first.frequencies, second.frequencies]),
            stretched_context=first.stretched_context,
            turning_point=first.turning_point or second.turning_point,
            first=first,
            second=second,
        )

    def cos_sin(self, start: int, count: int, prompt: int | None = None) -> tuple[Floats, Floats]:
        tables = (rope.cos_sin(start, count, prompt) for rope in (self.first, self.second))
        cos, sin = map(np.hstack, zip(*tables, strict=True))
        return cos, sin

    def stretch(self, prompt: int) -> object:
        return self.first.stretch(prompt), self.second.stretch(prompt)


def half(table: Tensor, second: bool) -> Tensor:
    """One kind's part of a `RopePair`'s cosines or sines."""
    pairs = table.shape[1] // 2
    return table[:, pairs:] if second else table[:, :pairs]


def rope_settings(config: Settings) -> Settings:
    """Reads both spellings: `rope_theta` with `rope_scaling`, and `rope_parameters`."""
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    context = config.count("max_position_embeddings")
    rope = config.section(key).with_defaults(
        rope_theta=config.number("rope_theta", 10000.0),
        partial_rotary_factor=config.number("partial_rotary_factor", 1.0),
        original_max_position_embeddings=context,
    )
    # As in transformers, the config's own lengths win over those among its RoPE settings.
    lengths = ("max_position_embeddings", "original_max_position_embeddings")
    rope.values |= {key: config.count(key) for key in lengths if key in config}
    return rope


def read_rope(config: Settings, head_dim: int, partial: bool = False) -> Rope:
    """`partial` says that the architecture can turn just the start of each head."""
    return rope_of(rope_settings(config), head_dim, partial)


def rope_of(rope: Settings, head_dim: int, partial: bool = False) -> Rope:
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
    return Rope(_divided(frequencies, rope, "factors"))


def _divided(frequencies: Floats, rope: Settings, key: str) -> Floats:
    factors = rope.values.get(key)
    fits = isinstance(factors, list) and len(factors) == len(frequencies)
    if not fits or not all(type(x) in (int, float) and 0 < x < 1e30 for x in factors or ()):
        raise rope.refusal(f"'{key}' must be {len(frequencies)} positive factors, one for a pair.")
    return (frequencies / np.array(factors, np.float32)).astype(np.float32)


def _long(frequencies: Floats, rope: Settings) -> Rope:
    original = rope.count("original_max_position_embeddings", least=2)
    factor = rope.number("factor", rope.count("max_position_embeddings") / original)
    return _Long(
        _divided(frequencies, rope, "short_factor"),
        rope.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1), original))),
        turning_point=original,
        long_frequencies=_divided(frequencies, rope, "long_factor"),
    )


def _dynamic(frequencies: Floats, rope: Settings) -> Rope:
    original, factor = rope.count("max_position_embeddings"), rope.number("factor")
    context = int(min(original * factor, 2**31 - 1))
    return _Dynamic(frequencies, stretched_context=context, original=original, factor=factor)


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
    "longrope": _long,
    "dynamic": _dynamic,
    "per_pair": _per_pair,
}
