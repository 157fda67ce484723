"""Hands tensors to C kernels, which trust their sizes, and gives autograd their gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pumice.host.call import Call
from pumice.torch.fallback import refuse_forward_mode, suits_a_kernel, twin_gradients


def run(name: str, /, **fields: Tensor | float | None) -> None:
    """A tensor passes its address."""
    refuse_forward_mode()
    plain = {key: x.data_ptr() if isinstance(x, Tensor) else x for key, x in fields.items()}
    Call(name, **plain).run()


def dense(x: Tensor) -> Tensor:
    """x in float32 and in order, which is x itself if it is so already."""
    if not x.is_cpu:
        raise TypeError(f"the kernels take tensors on the CPU, not on {x.device}")
    return x.resolve_neg().contiguous().float()


def dense_or_none(x: Tensor | None) -> Tensor | None:
    return None if x is None else dense(x)


def floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def check_shape(name: str, x: Tensor | None, *shape: int) -> None:
    if x is not None and x.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {tuple(x.shape)}")


class Gradients(NamedTuple):
    """How to differentiate an operator whose inputs are so many `tensors`, and then settings.

    `kernel` takes the results' gradients and the inputs, and gives a gradient for each tensor.
    `twin` is the operator in PyTorch, for when the kernel won't do. With `has_trail`, the last
    result is only for `kernel`, which gets it in place of its gradient.
    """

    tensors: int
    kernel: Callable[..., Any]
    twin: Callable[..., Any]
    has_trail: bool = False

    def register(self, operator: Any) -> None:
        operator.register_autograd(self.backward, setup_context=self.keep)

    def keep(self, ctx: Any, inputs: tuple[Any, ...], output: Any = None) -> None:
        ctx.settings, trail = inputs[self.tensors :], output[-1:] if self.has_trail else ()
        ctx.save_for_backward(*inputs[: self.tensors], *trail)
        if self.has_trail:
            ctx.mark_non_differentiable(*trail)
            ctx.set_materialize_grads(False)  # or autograd would fill a gradient for the trail
            ctx.shapes = [result.shape for result in output[:-1]]

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        saved, settings = ctx.saved_tensors, ctx.settings
        inputs, trail = saved[: self.tensors], saved[self.tensors :]
        if trail:
            pairs = zip(grads[:-1], ctx.shapes, strict=True)
            grads = tuple(floats(*shape).zero_() if x is None else x for x, shape in pairs)
        if suits_a_kernel(*grads):
            found = self.kernel(*grads, *trail, *inputs, *settings)
        else:
            found = twin_gradients(lambda *x: self.twin(*x, *settings), inputs, *grads)
        wanted = (None if x is None else grad for x, grad in zip(inputs, found, strict=True))
        return *wanted, *(None for _ in settings)
