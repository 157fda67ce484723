"""Makes one vector of a text's many. These steps are small, and run on the host."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pumice.host.types import Floats

Step = Callable[[Floats], Floats]

# Each takes the tokens' vectors, and the first token that counts. They have the names that
# sentence-transformers gives them, and the order in which it joins several.
POOLINGS: dict[str, Callable[[Floats, int], Floats]] = {
    "cls": lambda x, first: x[first],
    "max": lambda x, first: x[first:].max(axis=0),
    "mean": lambda x, first: x[first:].mean(axis=0),
    "mean_sqrt_len_tokens": lambda x, first: x[first:].sum(axis=0) / (len(x) - first) ** 0.5,
    "weightedmean": lambda x, first: np.average(x[first:], 0, np.arange(first, len(x)) + 1),
    "lasttoken": lambda x, first: x[-1],
}

# By the name of PyTorch's class.
ACTIVATIONS: dict[str, Step] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}


def normalised(x: Floats) -> Floats:
    return x / max(float(np.linalg.norm(x)), 1e-12)


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Floats
    bias: Floats
    activation: Step

    def __call__(self, x: Floats) -> Floats:
        return self.activation(self.weight @ x + self.bias)
