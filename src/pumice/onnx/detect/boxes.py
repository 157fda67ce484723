"""Turns the outputs of YOLO models into boxes, and suppresses those that overlap.

A layout says how a family of models arranges its outputs. Each function here reads one, and gives a
box for each place as (left, top, right, bottom) in pixels, with a score for each class.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pumice.errors import ModelError
from pumice.host.types import Array

Size = tuple[int, int]
"""Height and width."""

_STRIDES = (8, 16, 32)
_YOLOV7_ANCHORS = [12, 16, 19, 36, 40, 28, 36, 75, 76, 55, 72, 146, 142, 110, 192, 243, 459, 401]
_MOST_CANDIDATES = 3000
_FEWEST_LEVELS = 8  # that show an output to be in steps, and not just sparse


class Found(NamedTuple):
    boxes: Array
    scores: Array
    classes: Array

    def only(self, chosen: Array) -> "Found":
        return Found(*(values[chosen] for values in self))


def _corners(centres: Array, sizes: Array) -> Array:
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def _best(boxes: Array, by_class: Array, threshold: float, is_object: Array | int = 1) -> Found:
    scores = by_class.max(1) * is_object
    kept = scores >= threshold
    return Found(boxes[kept], scores[kept], by_class[kept].argmax(1))


def _places(size: Size) -> Array:
    """The column, the row and the stride of each cell of the three grids."""
    grids = [(n, np.ndindex(-(-size[0] // n), -(-size[1] // n))) for n in _STRIDES]
    return np.array([(x, y, n) for n, cells in grids for y, x in cells], np.float32)


def _rows(outputs: Sequence[Array], size: Size) -> Array:
    """A row for each place. The places are along the longer axis, unless a grid says otherwise."""
    (matrix,) = outputs[0]
    count = sum(-(-size[0] // n) * -(-size[1] // n) for n in _STRIDES)
    is_turned = matrix.shape[1] == count or (count != len(matrix) < matrix.shape[1])
    return matrix.T if is_turned else matrix  # type: ignore[no-any-return]


def _yolov8(outputs: Sequence[Array], size: Size, threshold: float) -> Found:
    rows = _rows(outputs, size)
    return _best(_corners(rows[:, :2], rows[:, 2:4]), rows[:, 4:], threshold)


def _yolov5(outputs: Sequence[Array], size: Size, threshold: float) -> Found:
    (rows,) = outputs[0]
    return _best(_corners(rows[:, :2], rows[:, 2:4]), rows[:, 5:], threshold, rows[:, 4])


def _yolox(outputs: Sequence[Array], size: Size, threshold: float) -> Found:
    (rows,), places = outputs[0], _places(size)
    cells, strides = places[:, :2], places[:, 2:]
    boxes = _corners((rows[:, :2] + cells) * strides, np.exp(rows[:, 2:4]) * strides)
    return _best(boxes, rows[:, 5:], threshold, rows[:, 4])


def _yolov10(outputs: Sequence[Array], size: Size, threshold: float) -> Found:
    (rows,) = outputs[0]
    rows = rows[rows[:, 4] >= threshold]
    return Found(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))


def _yolonas(outputs: Sequence[Array], size: Size, threshold: float) -> Found:
    (boxes,), (scores,) = outputs
    return _best(boxes.reshape(len(scores), 4), scores, threshold)


def _yolov7_heads(outputs: Sequence[Array], size: Size, threshold: float) -> Found:
    boxes, rest = [], []
    finest_first = sorted(outputs, key=lambda head: -head.size)
    for head, anchors in zip(finest_first, np.reshape(_YOLOV7_ANCHORS, (3, 3, 1, 2)), strict=True):
        cells = np.indices(head.shape[2:]).reshape(2, -1)[::-1].T
        rows = head.reshape(3, -1, len(cells)).transpose(0, 2, 1)
        centres = (2 * rows[..., :2] - 0.5 + cells) * size[0] / head.shape[2]
        sizes = (2 * rows[..., 2:4]) ** 2 * anchors
        boxes.append(_corners(centres.reshape(-1, 2), sizes.reshape(-1, 2)))
        rest.append(rows[..., 4:].reshape(3 * len(cells), -1))
    scores = np.concatenate(rest)
    return _best(np.concatenate(boxes), scores[:, 1:], threshold, scores[:, 0])


LAYOUTS: dict[str, Callable[[Sequence[Array], Size, float], Found]] = {
    "yolov8": _yolov8,
    "yolov5": _yolov5,
    "yolov10": _yolov10,
    "yolox": _yolox,
    "yolonas": _yolonas,
    "yolov7-heads": _yolov7_heads,
}


def _possible_layouts(outputs: Sequence[Array], size: Size) -> list[str]:
    """Told by the shapes, and by whether the numbers that start each row can be pixels."""
    shapes, count = [x.shape for x in outputs], len(_places(size))
    if [len(shape) for shape in shapes] == [3, 3] and shapes[0] == (1, shapes[1][1], 4):
        return ["yolonas"]
    if len(shapes) != 1 or len(shapes[0]) != 3 or min(shapes[0][1:]) < 5:
        return []
    rows = _rows(outputs, size)
    if rows.shape != shapes[0][1:]:
        return ["yolov8"]
    if len(rows) == count and np.abs(rows[:, :2]).max() < min(size) / 4:
        return ["yolox"]
    if len(rows) == 3 * count:
        return ["yolov5"]
    is_final = rows.shape[1] == 6 and len(rows) != count and (rows[:, 5] % 1 == 0).all()
    return ["yolov10"] if is_final else ["yolov5", "yolov8"]


def _require_fine_steps(values: Array) -> None:
    """An int8 output that holds both boxes and scores has steps of pixels, and no score is left."""
    levels = np.unique(values)
    step = np.diff(levels).min() if len(levels) >= _FEWEST_LEVELS else 0
    if step > 1 / 4 and step % 1:  # boxes in whole pixels show no rounding
        raise ModelError(
            f"the model rounds its scores, with its boxes, to steps of {step:.2g}, so it can find "
            "nothing: quantise it again, and leave the nodes after its last convolutions in floats"
        )


def layout_of(outputs: Sequence[Array], size: Size, given: str | None) -> str:
    """The layout that the outputs for some image must have, or else the one given, if they fit."""
    shapes = ", ".join(str(list(x.shape)) for x in outputs)
    if given is None and len(possible := _possible_layouts(outputs, size)) != 1:
        raise ModelError(
            f"outputs of the shapes {shapes} don't show one layout of YOLO's. If the model is a "
            f"detector, give --layout: {' or '.join(possible or LAYOUTS)}"
        )
    layout = given or possible[0]
    try:
        boxes, scores, _ = LAYOUTS[layout](outputs, size, -np.inf)
    except (ValueError, IndexError):
        raise ModelError(f"outputs of the shapes {shapes} don't fit the layout {layout}") from None
    _require_fine_steps(outputs[-1])
    if not scores.size or not (np.abs(scores - 0.5) < 0.51).all():
        raise ModelError(f"in the layout {layout}, the model's scores are not from 0 to 1")
    if 0 < boxes.max() < 2:
        raise ModelError(f"in the layout {layout}, the model's boxes are not in pixels")
    return layout


def suppressed(found: Found, overlap: float, most: int) -> Found:
    """The best boxes first. One goes if it overlaps a better one of its class by over `overlap`.

    An overlap is the area that two boxes share, over the area that they cover together.
    """
    found = found.only(np.argsort(-found.scores, kind="stable")[:_MOST_CANDIDATES])
    starts, ends = found.boxes[:, :2], found.boxes[:, 2:]
    areas = (ends - starts).prod(1)
    kept, left = list[int](), np.flatnonzero((ends > starts).all(1) & np.isfinite(areas))
    while len(left) and len(kept) < most:
        best, left = left[0], left[1:]
        kept.append(best)
        sides = np.minimum(ends[left], ends[best]) - np.maximum(starts[left], starts[best])
        shared = sides.clip(0).prod(1)
        is_apart = shared <= overlap * (areas[left] + areas[best] - shared)
        left = left[is_apart | (found.classes[left] != found.classes[best])]
    return found.only(np.array(kept, int))
