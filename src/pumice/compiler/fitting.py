"""Fits parameters to measured times, by robust least squares on their logarithms."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pumice.compiler.timing import Profile
from pumice.host.types import Array
from pumice.isa.geometry import Workload

_NOISE = 0.1  # larger relative errors count for less than their square
_PULL = 0.02  # towards the start, so that a parameter that no time depends on stays there
_NUDGE = 1e-3
_ROUNDS = 40


class Sample(NamedTuple):
    """The work of the busiest core, and how long it took."""

    tasks: Counter[Workload]
    cores: int
    submits: int
    us: float

    def predicted(self, profile: Profile) -> float:
        busy = sum(count * profile.task(work, self.cores) for work, count in self.tasks.items())
        return self.submits * profile.submit_us + busy


def fit(
    start: Mapping[str, float], ratios: Callable[[dict[str, float]], Sequence[float]]
) -> dict[str, float]:
    """The positive parameters that bring `ratios`, each predicted over measured, nearest to 1."""
    origin = np.array(list(start.values()))

    def named(point: Array) -> dict[str, float]:
        return dict(zip(start, (origin * np.exp(point)).tolist(), strict=True))

    def residuals(point: Array) -> Array:
        errors = np.log(ratios(named(point)))
        softened = np.sign(errors) * _NOISE * np.sqrt(np.log1p((errors / _NOISE) ** 2))
        return np.concatenate([softened, _PULL * point])

    point, damping = np.zeros(len(start)), 1e-2
    axes, now = np.eye(len(start)), residuals(point)
    for _ in range(_ROUNDS):  # Levenberg and Marquardt's method
        slopes = np.array([residuals(point + _NUDGE * axis) - now for axis in axes]) / _NUDGE
        step = np.linalg.solve(slopes @ slopes.T + damping * axes, -slopes @ now).clip(-1, 1)
        if np.abs(step).max() < _NUDGE / 10:
            break
        then = residuals(point + step)
        if then @ then < now @ now:
            point, now, damping = point + step, then, damping / 3
        else:
            damping *= 5
    return named(point)


def refit(profile: Profile, names: Sequence[str], samples: Sequence[Sample]) -> Profile:
    """The profile with the named parameters fitted to one board's samples."""

    def ratios(values: dict[str, float]) -> list[float]:
        trial = profile._replace(**values)
        return [sample.predicted(trial) / sample.us for sample in samples]

    return profile._replace(**fit({name: getattr(profile, name) for name in names}, ratios))
