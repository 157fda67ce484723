"""Normalisation along the last axis."""

from typing import Any

import numpy as np

from pumice.compiler.graph import Tensor, lift
from pumice.ops.eager import op


@op
def rms_norm(x: Any, weight: Any, eps: float = 1e-6) -> Any:
    """x / sqrt(mean(x ** 2) + eps) * weight."""
    x, weight = lift(x), lift(weight)
    if weight.shape != x.shape[-1:] or not x.ndim:
        raise ValueError(
            f"rms_norm: a weight of shape {weight.shape} doesn't fit rows of {x.shape}"
        )
    return Tensor("rms_norm", x.shape, np.float32, {"x": x, "weight": weight}, eps=float(eps))
