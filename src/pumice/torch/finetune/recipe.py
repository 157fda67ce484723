"""How to train: the options of `pumice finetune`."""

import math
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Recipe:
    full: bool
    rank: int
    epochs: float
    steps: int | None
    batch_size: int
    accumulate: int
    learning_rate: float
    max_length: int
    held_out: float
    raw: bool
    seed: int
    recompute: bool
    save_every: int

    def __post_init__(self) -> None:
        for flag, value in (("--epochs", self.epochs), ("--learning-rate", self.learning_rate)):
            if not 0 < value < math.inf:
                raise ValueError(f"{flag} must be a positive number, not {value}.")
        if not 0 <= self.held_out < 1:
            raise ValueError(f"--held-out is a share from 0 to below 1, not {self.held_out}.")

    def decisive(self) -> dict[str, Any]:
        """What decides the result, and so must not change when a run resumes."""
        return {k: v for k, v in asdict(self).items() if k not in ("recompute", "save_every")}
