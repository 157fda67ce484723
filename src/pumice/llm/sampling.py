"""Chooses the next token: penalties, temperature, top-k, top-p, min-p, then the rarer filters."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pumice.errors import ModelError
from pumice.store.settings import Settings

Odds = NDArray[np.floating[Any]]

_BLOCK = 256
MOST_LOGPROBS = 20

FILTERS = ("top_k", "top_p", "min_p", "typical_p")


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy. The other defaults each turn their step off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    repetition_window: int | None = None
    """How many of the last tokens the repetition penalty looks at, if not all."""

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, not {self.temperature}.")
        check_count("top_k", self.top_k)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if not 0 < self.repetition_penalty < math.inf:
            raise ValueError(f"repetition_penalty must be above 0, not {self.repetition_penalty}.")
        check_count("repetition_window", self.repetition_window or 0)
        for name in ("min_p", "typical_p"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be from 0 to 1, not {getattr(self, name)}.")
        for name in ("presence_penalty", "frequency_penalty"):
            if not -2 <= getattr(self, name) <= 2:
                raise ValueError(f"{name} must be from -2 to 2, not {getattr(self, name)}.")

    @classmethod
    def read(cls, settings: Settings) -> "Sampling":
        """What a generation_config.json recommends."""
        penalty = settings.number("repetition_penalty", 1.0)
        if not settings.flag("do_sample") or settings.values.get("temperature") == 0:
            return cls(repetition_penalty=penalty)
        return cls(
            temperature=settings.number("temperature", 1.0),
            top_k=max(settings.count("top_k", 0, least=-1), 0),
            top_p=min(settings.number("top_p", 1.0), 1.0),
            repetition_penalty=penalty,
            min_p=settings.share("min_p", 0.0),
            typical_p=settings.share("typical_p", 1.0),
            epsilon_cutoff=settings.share("epsilon_cutoff", 0.0),
            eta_cutoff=settings.share("eta_cutoff", 0.0),
        )

    def overridden(self, **choices: float | None) -> "Sampling":
        """With the choices that aren't None. Asking for one of the filters is asking to sample."""
        given = {name: value for name, value in choices.items() if value is not None}
        if self.temperature == 0 and given.keys() & FILTERS:
            given.setdefault("temperature", 1.0)
        return replace(self, **given)  # type: ignore[arg-type]


def check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 0:
        raise ValueError(f"{name} must be a whole number of 0 or more, not {value!r}.")


class Mask(Protocol):
    """Changes the scores of one answer before each draw, and then hears which token was drawn.

    It never sees a drafted token that was rejected, so it needs no way back.
    """

    def apply(self, logits: NDArray[np.float32]) -> None: ...

    def append(self, token: int) -> None: ...


class Bias:
    """A mask that adds a fixed number to some tokens' logits."""

    def __init__(self, biases: Mapping[int, float], vocabulary: int) -> None:
        if not isinstance(biases, Mapping):
            raise ValueError("logit_bias must be a dict from token ids to numbers.")
        for id, bias in biases.items():
            if not isinstance(id, Integral) or not 0 <= id < vocabulary:
                raise ValueError(f"logit_bias has {id!r:.40}, which is no id below {vocabulary}.")
            if not isinstance(bias, Real) or not (abs(bias) <= 1e30 or bias == -math.inf):
                raise ValueError(f"logit_bias must add a number or -inf, not {bias!r:.40}.")
        self._ids = np.fromiter(biases, np.intp)
        self._biases = np.fromiter(biases.values(), np.float32)

    def apply(self, logits: NDArray[np.float32]) -> None:
        logits[self._ids] += self._biases

    def append(self, token: int) -> None:
        """No token changes it."""


class Logprobs(NamedTuple):
    """The natural logarithm of a token's probability, before any setting has changed that."""

    logprob: float
    top: list[tuple[int, float]]
    """The likeliest ids in its place, each with its own. The best comes first."""


class Sampler:
    """Draws the tokens of one answer, never one of the `banned` ids.

    The `constraint` always holds. Where the other masks forbid all that it allows, they give way.
    """

    def __init__(
        self,
        sampling: Sampling,
        seed: int | None,
        prompt: Sequence[int],
        banned: Sequence[int],
        *masks: Mask,
        constraint: Mask | None = None,
        logprobs: int | None = None,
    ) -> None:
        if logprobs is not None and not (type(logprobs) is int and 0 <= logprobs <= MOST_LOGPROBS):
            raise ValueError(f"logprobs must be from 0 to {MOST_LOGPROBS}, not {logprobs!r:.40}.")
        if seed is not None:
            check_count("seed", seed)
        self._sampling = sampling
        self._random = np.random.default_rng(seed)
        self._seen, self._ids = set(prompt), list(prompt)
        self._drawn = Counter[int]()
        self._banned = np.array(banned, np.intp)
        self._masks = (*masks, constraint) if constraint else masks
        self._constraint, self._top = constraint, logprobs
        self.logprobs: list[Logprobs] = []
        """Of each drawn token, if they were asked for."""

    def draw(self, logits: NDArray[np.float32]) -> int:
        if self._sampling.temperature == 0:
            scores = self._scores(logits)
            token = int(scores.argmax())
            _check_is_allowed(scores[token])
        else:
            ids, weights = self.candidates(logits)
            # A running sum over a whole vocabulary is slow, so a block is drawn first.
            starts = np.arange(0, len(weights), _BLOCK)
            start = starts[self._pick(np.add.reduceat(weights, starts))]
            token = int(ids[start + self._pick(weights[start : start + _BLOCK])])
        if self._top is not None:
            self.logprobs.append(self._logprobs(logits, token, self._top))
        self._seen.add(token)
        self._ids.append(token)
        self._drawn[token] += 1
        for mask in self._masks:
            mask.append(token)
        return token

    def candidates(
        self, logits: NDArray[np.float32]
    ) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """The ids that may be drawn, in rising order, with weights in proportion to their odds."""
        scores = self._scores(logits)
        top_k, top_p = self._sampling.top_k, self._sampling.top_p
        if 0 < top_k < len(scores):
            ids = np.flatnonzero(scores >= np.partition(scores, -top_k)[-top_k])
            scores = scores[ids]
        else:
            ids = np.arange(len(scores))
        # The clip keeps an extreme temperature from becoming 0 or infinity in float32.
        temperature = np.float32(np.clip(self._sampling.temperature, 1e-20, 1e20))
        _check_is_allowed(best := scores.max())
        with np.errstate(over="ignore"):
            weights = np.exp((scores - best) / temperature)
        # The likeliest token weighs 1, so min-p is itself a weight.
        least = max(self._sampling.min_p, _least_in_nucleus(weights, top_p) if top_p < 1 else 0)
        if least > 0:
            kept = np.flatnonzero(weights >= least)
            ids, weights = ids[kept], weights[kept]
        for name, keeps in _RARE_FILTERS.items():
            if 0 < (setting := getattr(self._sampling, name)) < 1:
                ids, weights = ids[weights > 0], weights[weights > 0]
                kept = np.flatnonzero(keeps(weights / weights.sum(dtype=np.float64), setting))
                ids, weights = ids[kept], weights[kept]
        return ids, weights

    def _logprobs(self, logits: NDArray[np.float32], token: int, count: int) -> Logprobs:
        scores = logits.copy()
        scores[self._banned] = -np.inf
        scores -= scores.max()
        scores -= np.log(np.exp(scores).sum())
        count = min(count, len(scores) - len(self._banned))
        ids: Any = np.flatnonzero(scores >= np.partition(scores, -count)[-count]) if count else []
        top = sorted(((int(id), float(scores[id])) for id in ids), key=lambda pair: -pair[1])
        return Logprobs(float(scores[token]), top[:count])

    def _pick(self, weights: NDArray[np.float32]) -> int:
        totals = np.cumsum(weights, dtype=np.float64)
        return int(np.searchsorted(totals, self._random.random() * totals[-1], side="right"))

    def _scores(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        scores = logits.copy()
        for mask in self._masks:
            mask.apply(scores)
        if self._constraint and scores.max() == -np.inf:
            scores = logits.copy()
            self._constraint.apply(scores)
        penalty, window = self._sampling.repetition_penalty, self._sampling.repetition_window
        if penalty != 1 and window != 0:
            seen = np.fromiter(self._ids[-window:] if window else self._seen, np.intp)
            repeated = scores[seen].astype(np.float64)
            penalised = np.where(repeated > 0, repeated / penalty, repeated * penalty)
            scores[seen] = np.where(repeated > -np.inf, np.clip(penalised, -1e30, 1e30), -np.inf)
        presence, frequency = self._sampling.presence_penalty, self._sampling.frequency_penalty
        if presence or frequency:
            counts = np.fromiter(self._drawn.values(), np.float32)
            scores[np.fromiter(self._drawn, np.intp)] -= presence + frequency * counts
        scores[self._banned] = -np.inf
        return scores


def _check_is_allowed(best_score: float) -> None:
    if best_score == -np.inf:
        raise ModelError(
            "logit_bias or generation_config.json forbids every next token. Loosen its settings."
        )


def _entropy(odds: Odds) -> float:
    return -float(odds @ np.log(odds))


def _typical(odds: Odds, mass: float) -> NDArray[np.bool_]:
    """The tokens whose surprise is nearest to the expected one, until they have `mass` in all."""
    distances = np.abs(np.log(odds) + _entropy(odds))
    order = distances.argsort()
    last = min(int(np.searchsorted(np.cumsum(odds[order]), mass)), len(odds) - 1)
    return distances <= float(distances[order[last]])


def _above(odds: Odds, cutoff: float) -> NDArray[np.bool_]:
    return np.greater_equal(odds, min(cutoff, odds.max()))


def _above_eta(odds: Odds, cutoff: float) -> NDArray[np.bool_]:
    return _above(odds, min(cutoff, math.sqrt(cutoff) * math.exp(-_entropy(odds))))


# Each gives the tokens that it keeps.
_RARE_FILTERS: dict[str, Callable[[Odds, float], NDArray[np.bool_]]] = {
    "typical_p": _typical,
    "epsilon_cutoff": _above,
    "eta_cutoff": _above_eta,
}


def _least_in_nucleus(weights: NDArray[np.float32], top_p: float) -> float:
    """The least weight among the fewest tokens that together have `top_p` of the total."""
    total = float(weights.sum(dtype=np.float64))
    # Tokens below this weigh less than 1 - top_p all together, so they needn't be sorted.
    negligible = (1 - top_p) * total / len(weights)
    ranked = np.sort(weights[weights >= negligible])[::-1]
    last = np.searchsorted(np.cumsum(ranked, dtype=np.float64), top_p * total)
    return float(ranked[min(int(last), len(ranked) - 1)])
