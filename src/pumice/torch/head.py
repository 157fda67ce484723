"""A language model's output head, which can put its product off and fuse it with the loss.

It then returns `Logits` that are not computed yet. If they reach the loss unread, as they do unless
the model scales or caps them, the loss takes the head's input and weight in their place.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from pumice.errors import PumiceError
from pumice.torch import operators
from pumice.torch.deferred import Deferred
from pumice.torch.engine import Fingerprint, Packing, fingerprint, padded
from pumice.torch.kernels import head_cross_entropy
from pumice.torch.linear import LinearPatch

# Smaller logits cost little to keep, and can then be read at any time.
_LEAST_BYTES = 16 << 20


class Logits(Deferred):
    product: "Product"

    @property
    def is_needed(self) -> bool:
        """Whether something has read them, or waits for their gradient."""
        return self.is_read or self.retains_grad or bool(self._backward_hooks)


_made: ContextVar[list[Logits] | None] = ContextVar("made", default=None)


@contextmanager
def deferring() -> Iterator[None]:
    made: list[Logits] = []
    token = _made.set(made)
    try:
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
        logits: Logits = _Defer.apply(rows, weight, product, shape, dtype)  # type: ignore[no-untyped-call]
        made.append(logits)
        return logits


class Product:
    """`x @ weight.T`, yet to be done. It is the `Head` that the fused loss multiplies with."""

    def __init__(self, patch: HeadPatch, x: Tensor, weight: Tensor) -> None:
        self.patch = patch
        self.x = x
        self.weight = weight
        self.parts: dict[int, Fingerprint] = {}
        """What the loss found in each part of the weight, by the part's first row."""

    def loss(self, labels: Tensor, ignore_index: int, items: Any) -> Tensor:
        return head_cross_entropy(
            self.x, self.weight, labels, self, ignore_index=ignore_index, items=items
        )

    def logits(self, x: Tensor, part: Tensor, first: int) -> Tensor:
        state = fingerprint(part)
        self.parts.setdefault(first, state)
        return self.patch.multiply(x, part, True, first, state)

    def input_gradient(self, d_logits: Tensor, part: Tensor, first: int) -> Tensor:
        return self.patch.multiply(d_logits, part, False, first, self.parts[first])

    def weight_gradient(self, d_logits: Tensor, x: Tensor, out: Tensor) -> None:
        self.patch.engine.product(padded(d_logits).T, padded(x), out)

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
    """Gives the logits the gradients of a linear layer, for a loss of the user's own."""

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
        operators.keep_for_linear(ctx, (x, weight, True, product.patch.handle), logits)
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *operators.linear_gradients(ctx, grad.reshape(-1, grad.shape[-1])), None
