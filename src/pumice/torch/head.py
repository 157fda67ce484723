"""A language model's output head, which can put its product off and fuse it with the loss.

It then returns `Logits` that are not computed yet. If they reach the loss unread, as they do unless
the model scales or caps them, the loss takes the head's input and weight in their place.

Autograd still sees the usual graph, from the head through the logits to the loss. The gradient of
the logits is put off in the same way. If it reaches the head unread, the kernel finds the head's
gradients without it. If a hook, a second loss or the caller reads it, it is computed in full.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pumice.errors import PumiceError
from pumice.torch import heap, operators
from pumice.torch.deferred import Deferred
from pumice.torch.embedding import sharing_weights, through_embedding
from pumice.torch.engine import Fingerprint, Packing, fingerprint
from pumice.torch.fallback import suits_a_kernel, twin_gradients
from pumice.torch.kernels.cross_entropy import Kept, Powers, head_cross_entropy, head_gradients
from pumice.torch.linear import LinearPatch

# Smaller logits cost little to keep, and can then be read at any time.
_LEAST_BYTES = 16 << 20


class Logits(Deferred):
    product: "Product"


class _Gradient(Deferred):
    """The gradient of `scale` times the fused loss, with respect to the logits of `product`."""

    product: "Product"
    kept: Kept
    powers: Powers | None
    scale: float


_made: ContextVar[list[Logits] | None] = ContextVar("made", default=None)


@contextmanager
def deferring() -> Iterator[None]:
    made: list[Logits] = []
    token = _made.set(made)
    try:
        with sharing_weights():
            yield
    finally:
        _made.reset(token)
    for logits in made:
        if not logits.product.parts:  # no loss took them, so nothing notes the weight's values
            _ = logits.contents


class HeadPatch(LinearPatch):
    def project(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        made = None if torch.compiler.is_compiling() else _made.get()
        size = 4 * x.numel() // x.shape[-1] * len(weight)
        if made is None or bias is not None or size <= _LEAST_BYTES:
            return super().project(x, weight, bias, dtype)
        # A copy, since the caller may change the hidden states before it reads the logits.
        rows, shape = x.reshape(-1, x.shape[-1]).clone(), (*x.shape[:-1], len(weight))
        product = Product(self, rows, weight)
        weight = through_embedding(weight)
        logits: Logits = _Defer.apply(rows, weight, product, shape, dtype)  # type: ignore[no-untyped-call]
        made.append(logits)
        return logits


class Product:
    """`x @ weight.T`, yet to be done. It is the `Head` that the fused loss multiplies with."""

    def __init__(self, patch: HeadPatch, x: Tensor, weight: Tensor) -> None:
        self.patch = patch
        self.x = x
        self.weight = weight
        self.trains = operators.is_training(weight)
        self.parts: dict[int, Fingerprint] = {}
        """What the loss found in each part of the weight, by the part's first row."""

    def logits(self, x: Tensor, part: Tensor, first: int, out: Tensor) -> None:
        # Resident even if it trains, so that the logits can be read after the optimiser's step.
        state = fingerprint(part)
        self.parts.setdefault(first, state)
        self.patch.multiply(x, part, True, first, state, out)

    def input_gradient(self, d_logits: Tensor, part: Tensor, first: int) -> Tensor:
        if self.trains:
            return self.patch.stream(d_logits, part, False)
        return self.patch.multiply(d_logits, part, False, first, self.parts[first])

    def weight_gradient(self, d_logits: Tensor, x: Tensor, out: Tensor) -> None:
        self.patch.engine.product(d_logits.T, x, out)

    def compute(self) -> Tensor:
        """The forward pass's logits. After an optimiser's step, only the device has its weight."""
        x, weight = self.x.detach(), self.weight.detach()
        if not self.parts:
            return self.patch.multiply(x, weight, True)
        whole = torch.empty(len(x), sum(state.shape[0] for state in self.parts.values()))
        for first, state in self.parts.items():
            rows = slice(first, first + state.shape[0])
            held = self.patch.packings.get((True, first), Packing()).holds
            if state not in (held, fingerprint(weight[rows])):
                raise PumiceError(
                    "These logits were never computed, and the head's weight has changed since. "
                    "Read them, as with output.logits.detach(), before the optimiser's step."
                )
            whole[:, rows] = self.patch.multiply(x, weight[rows], True, first, state)
        return whole


class _Defer(torch.autograd.Function):
    """The head's place in the graph."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        product: Product,
        shape: tuple[int, ...],
        dtype: torch.dtype,
    ) -> Tensor:
        logits: Logits = Logits(shape, dtype, product.compute)
        logits.product = product
        operators.keep_for_linear(
            ctx, (x, weight, True, product.patch.handle, product.trains), logits
        )
        ctx.product = weakref.ref(product)  # which holds x for longer than autograd should
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if isinstance(grad, _Gradient) and not grad.is_read and grad.product is ctx.product():
            x, weight = ctx.saved_tensors
            powers, grad.powers = grad.powers, None  # autograd copies a gradient that others hold
            d_x, d_weight = head_gradients(x, weight, grad.product, grad.kept, grad.scale, powers)
            return d_x, d_weight, None, None, None
        return operators.linear_gradients(ctx, grad.reshape(-1, grad.shape[-1]))


def fused_loss(logits: Logits, labels: Tensor, ignore_index: int, items: Any) -> Tensor:
    """The sum of the losses of the labels that count, divided by `items` or by their number."""
    wants_d_x = torch.is_grad_enabled() and logits.product.x.requires_grad
    anchor = _Anchor.apply(logits)  # type: ignore[no-untyped-call]
    total: Tensor = _Loss.apply(anchor, logits.product, labels, ignore_index, wants_d_x)  # type: ignore[no-untyped-call]
    return (total / ((labels != ignore_index).sum() if items is None else items)).float()


class _Anchor(torch.autograd.Function):
    """Zeros that take no memory, and whose gradient goes to the logits.

    The loss holds these in place of the logits, which the caller is free to change afterwards.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        return torch.zeros((), dtype=logits.dtype, device="cpu").expand(logits.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, product: Product, labels: Tensor, ignored: int, wants_d_x: bool
    ) -> Tensor:
        x, weight = product.x, product.weight
        wanted = wants_d_x, product.trains
        if product.trains:  # its gradient comes on top of all the activations
            heap.note_gradient(4 * weight.numel())
        total, kept, ctx.powers = head_cross_entropy(x, weight, labels, product, ignored, *wanted)
        ctx.anchor, ctx.product = anchor, product
        ctx.save_for_backward(*kept)
        return total

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        anchor, product, kept = ctx.anchor, ctx.product, Kept(*ctx.saved_tensors)
        d_loss = d_loss.float()
        powers, ctx.powers = ctx.powers, None  # a second backward pass computes the logits again
        in_full = partial(_full_gradient, anchor, product, kept, d_loss)
        if not suits_a_kernel(d_loss):
            return in_full(), None, None, None, None
        gradient: _Gradient = _Gradient(anchor.shape, anchor.dtype, in_full)
        gradient.product, gradient.kept, gradient.scale = product, kept, float(d_loss)
        gradient.powers = powers
        after_the_pass = torch.autograd.Variable._execution_engine.queue_callback
        after_the_pass(partial(_read_if_held, weakref.ref(gradient)))
        return gradient, None, None, None, None


def _full_gradient(anchor: Tensor, product: Product, kept: Kept, d_loss: Tensor) -> Any:
    def twin(zeros: Tensor) -> Tensor:
        logits = product.compute() + zeros.reshape(len(kept.counted), -1)
        return functional.cross_entropy(logits[kept.counted], kept.labels, reduction="sum")

    return twin_gradients(twin, [anchor], d_loss)[0]


def _read_if_held(gradient: weakref.ref[_Gradient]) -> None:
    """Whoever still holds the gradient may read it after the weight has changed."""
    if (held := gradient()) is not None:
        _ = held.contents
