"""Cross-entropy fused with the output head, so that the logits take no memory of their own.

Chunks are of the vocabulary. Every product then has all the tokens as its rows, and each part of
the weight's gradient is written once. The forward pass also finds the gradient of x, as a running
softmax average of the weight's rows. So a frozen head takes two products, and others take three.

The third needs the logits again, once their total is known. If there are no more tokens than x has
columns, each chunk waits in the memory of its own part of the weight's gradient. Otherwise a fourth
product computes it again.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pumice.torch.engine import padded
from pumice.torch.kernels.tensors import check_shape, dense, floats, run

CHUNK = 6144
"""Tokens of the vocabulary: four of the NPU's deepest slices that keep its MAC array busy.

It is fixed, so a head can keep each chunk's weights packed.
"""


class Head(Protocol):
    """Who multiplies. `part` is the weight's rows from `first` on. Results are float32.

    x and `d_logits` end in rows of zeros, up to a number of rows that suits the device.
    """

    def logits(self, x: Tensor, part: Tensor, first: int, out: Tensor) -> None:
        """Stores `x @ part.T` in `out`, which is dense."""

    def input_gradient(self, d_logits: Tensor, part: Tensor, first: int) -> Tensor:
        """`d_logits @ part`."""

    def weight_gradient(self, d_logits: Tensor, x: Tensor, out: Tensor) -> None:
        """Stores `d_logits.T @ x` in `out`, which is dense."""


class Kept(NamedTuple):
    """What the loss leaves for its gradients. All but `counted` are of the counted rows only."""

    counted: Tensor
    """For each row of x, whether its label counts."""
    labels: Tensor
    log_total: Tensor
    miss: Tensor
    """The probability of all tokens but the label."""
    d_x: Tensor | None


class Powers(NamedTuple):
    """Each chunk's exp(logit - top), which one backward pass turns into the weight's gradient."""

    room: Tensor
    """Shaped like the weight. A chunk lies at the start of its own rows."""
    tops: list[Tensor]


def head_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    head: Head,
    ignore_index: int,
    wants_d_x: bool,
    wants_d_weight: bool = False,
) -> tuple[Tensor, Kept, Powers | None]:
    """The loss of the logits `x @ weight.T` against `labels`, one for each row of x.

    It is the sum, in double, over the labels that aren't ignored. Call it with autograd off.
    """
    vocabulary, width = weight.shape
    check_shape("x", x, len(labels), width)
    if not (x.is_cpu and weight.is_cpu and labels.is_cpu) or labels.is_floating_point():
        raise TypeError("cross-entropy takes CPU tensors, and integer labels")
    counted = labels != ignore_index
    labels = labels[counted].long()
    if len(wrong := labels[(labels < 0) | (labels >= vocabulary)]):
        raise IndexError(f"the label {int(wrong[0])} is outside the vocabulary of {vocabulary}")

    x = _counted_rows(x, counted)
    has_room = wants_d_weight and 0 < len(x) <= width and weight.dtype == torch.float32
    powers = Powers(floats(vocabulary, width), []) if has_room else None
    scan = _scan(x, weight, labels, head, wants_d_x, powers)
    log_odds = scan.total.log() + scan.top - scan.picked  # of the others against the label
    losses = torch.logaddexp(log_odds, torch.zeros_like(log_odds))
    miss, d_x = log_odds.sigmoid().float(), None
    if wants_d_x:
        # A total is at least 1 unless the label has no rival, and then nothing is weighted.
        d_x = scan.weighted.div_(scan.total.clamp(min=1).float()[:, None])
        d_x.sub_(weight.index_select(0, labels)).mul_(miss[:, None])
    total = losses.cumsum(0)[-1:].sum()  # in order, where `sum` would split it among threads
    return total, Kept(counted, labels, (scan.picked + losses).float(), miss, d_x), powers


def head_gradients(
    x: Tensor | None,
    weight: Tensor,
    head: Head,
    kept: Kept,
    scale: float,
    powers: Powers | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of x and of the weight, for `scale` times that loss. The second needs x."""
    d_x = None if kept.d_x is None else kept.d_x * scale
    if d_x is not None and len(d_x) < len(kept.counted):
        d_x = d_x.new_zeros(len(kept.counted), d_x.shape[1]).index_put_((kept.counted,), d_x)
    if x is None:
        return d_x, None
    return d_x, _weight_gradient(_counted_rows(x, kept.counted), weight, head, scale, kept, powers)


def _counted_rows(x: Tensor, counted: Tensor) -> Tensor:
    return padded(dense(x if counted.all() else x[counted]))


class _Scan(NamedTuple):
    """What a pass over the vocabulary leaves for each row. "Others" are all but its label."""

    picked: Tensor
    top: Tensor
    total: Tensor
    weighted: Tensor
    """The sum of the others' rows of the weight, each times exp(logit - top)."""


def _chunks(weight: Tensor, x: Tensor) -> list[tuple[int, Tensor]]:
    firsts = range(0, len(weight) if len(x) else 0, CHUNK)
    return [(first, weight[first : first + CHUNK]) for first in firsts]


def _chunk_in(room: Tensor, x: Tensor, part: Tensor) -> Tensor:
    """Dense logits at the start of some memory."""
    return room.view(-1)[: len(x) * len(part)].view(len(x), len(part))


def _fields(labels: Tensor, part: Tensor, first: int) -> dict[str, Any]:
    """What describes a chunk to the kernels, which leave its padding alone."""
    columns = {"first": first, "columns": len(part), "stride": 4 * len(part)}
    return {"labels": labels, "rows": len(labels), **columns}


def _scan(
    x: Tensor, weight: Tensor, labels: Tensor, head: Head, weighs: bool, powers: Powers | None
) -> _Scan:
    rows, width = len(labels), x.shape[1]
    picked, shrink, top = floats(rows), floats(rows), floats(rows).fill_(torch.finfo(x.dtype).min)
    total = x.new_zeros(rows, dtype=torch.float64)
    weighted = x.new_zeros(rows if weighs else 0, width)
    running = {"picked": picked, "top": top, "total": total, "shrink": shrink}
    spare = floats(0 if powers else len(x), min(CHUNK, len(weight)))
    for first, part in _chunks(weight, x):
        chunk = _chunk_in(powers.room[first:] if powers else spare, x, part)
        head.logits(x, part, first, chunk)
        run("cross_entropy_scan", logits=chunk, **running, **_fields(labels, part, first))
        if powers:
            powers.tops.append(top.clone())
        if weighs:
            more = dense(head.input_gradient(chunk, part, first))
            check_shape("the head's input gradient", more, *x.shape)
            run("cross_entropy_carry", sums=weighted, shrink=shrink, x=more, rows=rows, width=width)
    return _Scan(picked, top, total, weighted)


def _weight_gradient(
    x: Tensor, weight: Tensor, head: Head, scale: float, kept: Kept, powers: Powers | None
) -> Tensor:
    blank = weight.new_empty if len(x) else weight.new_zeros
    d_weight, scaled = powers.room if powers else blank(weight.shape), x * scale
    spare = floats(len(x), min(CHUNK, len(weight)))
    for index, (first, part) in enumerate(_chunks(weight, x)):
        d_logits, fields = _chunk_in(spare, x, part), _fields(kept.labels, part, first)
        if powers:
            d_logits[len(kept.labels) :] = 0
            fields |= {
                "powers": _chunk_in(powers.room[first:], x, part),
                "top": powers.tops[index],
            }
        else:
            head.logits(x, part, first, d_logits)
        fields |= {"log_total": kept.log_total, "miss": kept.miss}
        run("cross_entropy_gradient", logits=d_logits, **fields)
        place = d_weight[first : first + CHUNK]
        out = place if place.dtype == torch.float32 else floats(*place.shape)
        head.weight_gradient(d_logits, scaled, out)
        if out is not place:
            place.copy_(out)
    return d_weight
