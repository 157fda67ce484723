"""Normalisation along the last axis."""

from typing import Any

from pumice.compiler.graph import Tensor
from pumice.ops import checks
from pumice.ops.eager import op


def _eps(name: str, eps: float) -> float:
    if checks.finite(name, "eps", eps) < 0:
        raise ValueError(f"{name}: eps can't be negative, as {eps} is")
    return float(eps)


@op
def rms_norm(x: Any, weight: Any, eps: float = 1e-6) -> Any:
    """x / sqrt(mean(x ** 2) + eps) * weight, in x's type."""
    x, weight = checks.floats("rms_norm", x), checks.floats("rms_norm", weight)
    if weight.shape != x.shape[-1:] or not x.ndim:
        raise ValueError(
            f"rms_norm: a weight of shape {weight.shape} doesn't fit rows of {x.shape}"
        )
    inputs = {"x": x, "weight": weight}
    return Tensor("rms_norm", x.shape, x.dtype, inputs, eps=_eps("rms_norm", eps))


@op
def l2_norm(x: Any, eps: float = 1e-12) -> Any:
    """x / sqrt(sum(x ** 2) + eps)."""
    x = checks.with_rows("l2_norm", checks.floats("l2_norm", x))
    return Tensor("l2_norm", x.shape, x.dtype, {"x": x}, eps=_eps("l2_norm", eps))


@op
def softmax(x: Any) -> Any:
    """exp(x) / sum(exp(x)), for values of any size."""
    x = checks.with_rows("softmax", checks.floats("softmax", x))
    return Tensor("softmax", x.shape, x.dtype, {"x": x})
