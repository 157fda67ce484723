"""Rounds a matrix so that its outputs change little, rather than its weights.

This is GPTQ (Frantar et al., 2022) in the form that Chee et al. (2023) call LDLQ, which needs one
Cholesky factorisation and no inverse. The inputs of a matmul are correlated, so the error of
rounding the weights of one input can be taken up by the weights of those not yet rounded.

Matrices are [N, K] here, as a checkpoint has them: a row holds the weights of one output.
"""

from typing import NamedTuple

import numpy as np

from pumice.host.types import Array, Floats
from pumice.quantize.products import Multiply

_PANEL = 256  # columns of the factor that are computed together
_LEAF = 16  # inputs that are rounded one by one, between two matrix products


class Feedback(NamedTuple):
    """How errors are passed on. Matrices that have the same inputs share it."""

    order: Array
    """The inputs, by rising energy. They are rounded from the last to the first."""
    shares: Floats
    """[i, j], for i > j, is how much of the error of `order[i]` goes to `order[j]`."""


def feedback_of(moments: Floats, damping: float) -> Feedback:
    """`moments` is X^T X for the inputs X, and is overwritten: at K = 9728 it takes 379 MB.

    `damping` is added to its diagonal, as a share of the median there. It keeps the rounding from
    relying on correlations that only the calibration text has.
    """
    energy = moments.diagonal().copy()
    order = np.argsort(energy, kind="stable")
    for start in range(0, len(order), _PANEL):
        rows = slice(start, start + _PANEL)
        moments[rows] = moments[rows].take(order, axis=1)
    for start in range(0, len(order), _PANEL):
        columns = slice(start, start + _PANEL)
        moments[:, columns] = moments[order, columns]
    # The other terms keep float32's own error from making the matrix indefinite.
    added = damping * np.median(energy) + 1e-3 * energy[order] + 1e-6 * energy.max()
    np.fill_diagonal(moments, energy[order] + (added if energy.any() else 1))
    _factorise(moments)
    moments /= moments.diagonal().copy()
    return Feedback(order, moments)


def _factorise(matrix: Floats) -> None:
    """Leaves Cholesky's factor in the lower triangle. NumPy's own would make two float64 copies."""
    for start in range(0, len(matrix), _PANEL):
        panel = matrix[start:, start : start + _PANEL]
        width = panel.shape[1]
        panel -= matrix[start:, :start] @ matrix[start : start + width, :start].T
        corner = np.linalg.cholesky(panel[:width].astype(np.float64))
        panel[width:] = panel[width:] @ np.linalg.inv(corner).T.astype(np.float32)
        panel[:width] = corner


def rounded(steps: Floats, feedback: Feedback, low: int, high: int, multiply: Multiply) -> Array:
    """The int8 codes in [low, high] for [N, K] weights, which are given in units of their step."""
    order, shares = feedback
    errors = np.ascontiguousarray(steps.take(order, axis=1).T)  # the weights, until rounded
    aims = errors.copy()
    _settle(aims, errors, shares, (low, high), multiply)
    codes: Array = aims.astype(np.int8)[np.argsort(order)].T.copy()
    return codes


def _settle(
    aims: Floats, errors: Floats, shares: Floats, limits: tuple[int, int], multiply: Multiply
) -> None:
    """Rounds the later half of the inputs, passes its errors on, and rounds the earlier half."""
    if len(aims) > _LEAF:
        early, late = slice(len(aims) // 2), slice(len(aims) // 2, None)
        _settle(aims[late], errors[late], shares[late, late], limits, multiply)
        aims[early] += multiply(shares[late, early].T, errors[late])
        _settle(aims[early], errors[early], shares[early, early], limits, multiply)
        return
    low, high = limits
    for i in reversed(range(len(aims))):
        aim = aims[i]
        aim += shares[i + 1 :, i] @ errors[i + 1 :]
        np.minimum(np.maximum(np.rint(aim, out=aim), low, out=aim), high, out=aim)
        errors[i] -= aim
