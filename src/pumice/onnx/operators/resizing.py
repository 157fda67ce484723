"""Resize, as a table for each axis of the elements that are mixed, and of their weights."""

import math
from typing import Any

import numpy as np

from pumice.errors import ModelError
from pumice.graph.node import Tensor
from pumice.host.types import Array
from pumice.onnx.fold import check_size, integers, known
from pumice.onnx.operators.table import Setting, operator
from pumice.opset.resizing import resampled

_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _places(mapping: str, old: int, new: int, scale: float) -> Array:
    """Where in the input each element of the result lies. As in ONNX Runtime, it is float32."""
    at, factor = np.arange(new, dtype=np.float32), np.float32(scale)
    centred = (at + 0.5) / factor - 0.5
    places: dict[str, Array] = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + old / 2 * (1 - new / (old * scale)),
        "pytorch_half_pixel": centred * (new > 1),
        "align_corners": at * (old - 1) / max(new - 1, 1),
        "asymmetric": at / factor,
        "tf_half_pixel_for_nn": (at + 0.5) / factor,
    }
    if mapping not in places:
        raise ModelError(f'pumice resizes with {", ".join(places)}, not with "{mapping}"')
    return places[mapping].astype(np.float64)[:, None]


def _cubic(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _targets(old: Array, scales: Any, sizes: Any, policy: str) -> tuple[Any, Any]:
    """The new length and the scale of each axis."""
    if sizes is None or not sizes.size:
        factors = known(scales).astype(np.float32)
        return (old.astype(np.float32) * factors).astype(np.int64), factors
    new = np.array(integers(sizes))
    if policy == "stretch":
        return new, new / old
    factor = (new / old).min() if policy == "not_larger" else (new / old).max()
    return np.floor(old * factor + 0.5).astype(np.int64), np.full(len(old), factor)


@operator("Resize")
def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    node: Setting,
) -> Tensor:
    mapping, is_old = coordinate_transformation_mode, node.opset < 11
    scales, mapping = (roi, "asymmetric") if is_old else (scales, mapping)
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    lengths = np.array([x.shape[axis] for axis in axes])
    taps, targets = {}, _targets(lengths, scales, sizes, keep_aspect_ratio_policy)
    for axis, old, new, scale in zip(axes, lengths.tolist(), *targets, strict=True):
        check_size(int(new), 64)
        if new == old and scale == 1:
            continue
        places = _places(mapping, old, int(new), float(scale))
        if mode == "nearest":
            rounding = ("ceil" if scale < 1 else "floor") if is_old else nearest_mode
            indices, weights = _ROUNDINGS[rounding](places), np.ones_like(places)
        else:
            narrowing = min(scale, 1) if antialias else 1
            reach = math.ceil((2 if mode == "cubic" else 1) / narrowing)
            check_size(int(new) * reach, 64)
            indices = np.floor(places) + np.arange(1 - reach, reach + 1)
            distance = np.abs(indices - places) * narrowing
            weights = _cubic(distance, cubic_coeff_a) if mode == "cubic" else (1 - distance).clip(0)
            weights *= (indices >= 0) & (indices < old) if exclude_outside else 1
            weights /= weights.sum(1, keepdims=True)
        taps[axis] = indices.clip(0, old - 1).astype(np.int64), weights
    return resampled(x, taps)


@operator("Upsample")
def upsample(x: Tensor, scales: Any, *, mode: str = "nearest", node: Setting) -> Tensor:
    return resize(x, scales, mode=mode, node=node._replace(opset=10))
