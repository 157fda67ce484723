"""Cross-entropy fused with the output head, so that only a chunk of the logits ever exists.

Chunks are of the vocabulary. Every product then has all the tokens as its rows, and each part of
the weight's gradient is written once. The forward pass also finds the gradient of x, as a running
softmax average of the weight's rows. So a frozen head takes two products, and one that trains
takes four: its logits are computed again, once their total is known.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pumice.torch.kernels.tensors import check_shape, dense, floats, run

CHUNK = 4096
"""Tokens of the vocabulary. It is fixed, so a head can keep each chunk's weights packed."""


class Head(Protocol):
    """Who multiplies. `part` is the weight's rows from `first` on. Results are float32."""

    def logits(self, x: Tensor, part: Tensor, first: int) -> Tensor:
        """`x @ part.T`, which the caller overwrites, and drops before it asks again."""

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


def head_cross_entropy(
    x: Tensor, weight: Tensor, labels: Tensor, head: Head, ignore_index: int, wants_d_x: bool
) -> tuple[Tensor, Kept]:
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

    scan = _scan(_counted_rows(x, counted), weight, labels, head, wants_d_x)
    log_odds = scan.total.log() + scan.top - scan.picked  # of the others against the label
    losses = torch.logaddexp(log_odds, torch.zeros_like(log_odds))
    miss, d_x = log_odds.sigmoid().float(), None
    if wants_d_x:
        # A total is at least 1 unless the label has no rival, and then nothing is weighted.
        d_x = scan.weighted.div_(scan.total.clamp(min=1).float()[:, None])
        d_x.sub_(weight[labels]).mul_(miss[:, None])
    total = losses.cumsum(0)[-1:].sum()  # in order, where `sum` would split it among threads
    return total, Kept(counted, labels, (scan.picked + losses).float(), miss, d_x)


def head_gradients(
    x: Tensor | None, weight: Tensor, head: Head, kept: Kept, scale: float
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of x and of the weight, for `scale` times that loss. The second needs x."""
    d_x = None if kept.d_x is None else kept.d_x * scale
    if d_x is not None and len(d_x) < len(kept.counted):
        d_x = d_x.new_zeros(len(kept.counted), d_x.shape[1]).index_put_((kept.counted,), d_x)
    if x is None:
        return d_x, None
    rows = {"labels": kept.labels, "log_total": kept.log_total, "miss": kept.miss}
    return d_x, _weight_gradient(_counted_rows(x, kept.counted), weight, head, scale, rows)


def _counted_rows(x: Tensor, counted: Tensor) -> Tensor:
    return dense(x if counted.all() else x[counted])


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


def _logits(head: Head, x: Tensor, part: Tensor, first: int) -> tuple[Tensor, dict[str, Any]]:
    """A chunk of logits, and the kernels' fields that describe it."""
    logits = dense(head.logits(x, part, first))
    check_shape("the head's logits", logits, len(x), len(part))
    return logits, {"first": first, "rows": len(x), "columns": len(part), "stride": 4 * len(part)}


def _scan(x: Tensor, weight: Tensor, labels: Tensor, head: Head, weighs: bool) -> _Scan:
    rows, width = x.shape
    picked, shrink, top = floats(rows), floats(rows), floats(rows).fill_(torch.finfo(x.dtype).min)
    total = x.new_zeros(rows, dtype=torch.float64)
    weighted = x.new_zeros(rows if weighs else 0, width)
    running = {"picked": picked, "top": top, "total": total, "shrink": shrink}
    for first, part in _chunks(weight, x):
        powers, fields = _logits(head, x, part, first)
        run("cross_entropy_scan", logits=powers, labels=labels, **running, **fields)
        if weighs:
            more = dense(head.input_gradient(powers, part, first))
            check_shape("the head's input gradient", more, rows, width)
            run("cross_entropy_carry", sums=weighted, shrink=shrink, x=more, rows=rows, width=width)
        del powers
    return _Scan(picked, top, total, weighted)


def _weight_gradient(
    x: Tensor, weight: Tensor, head: Head, scale: float, rows: dict[str, Tensor]
) -> Tensor:
    d_weight = (weight.new_empty if len(x) else weight.new_zeros)(weight.shape)
    scaled = x * scale
    for first, part in _chunks(weight, x):
        d_logits, fields = _logits(head, x, part, first)
        run("cross_entropy_gradient", logits=d_logits, **rows, **fields)
        place = d_weight[first : first + CHUNK]
        out = place if place.dtype == torch.float32 else floats(*place.shape)
        head.weight_gradient(d_logits, scaled, out)
        if out is not place:
            place.copy_(out)
        del d_logits
    return d_weight
