"""The two operators, `pumice::linear` and `pumice::matmul`. Their gradients are these two again."""

from typing import Any

import torch
from torch import Tensor

from pumice.torch import heap
from pumice.torch.engine import padded
from pumice.torch.fallback import is_plain, is_plain_gradient, refuse_forward_mode
from pumice.torch.patch import find_patch


@torch.library.custom_op("pumice::linear", mutates_args=(), device_types="cpu")
def linear(x: Tensor, weight: Tensor, transposed: bool, handle: int, streamed: bool) -> Tensor:
    """`x @ weight`, or `x @ weight.T`, in float32. The weight stays resident unless `streamed`."""
    refuse_forward_mode()
    patch = find_patch(handle)
    result: Tensor = (patch.stream if streamed else patch.multiply)(x, weight, transposed)
    return result


@linear.register_fake
def _(x: Tensor, weight: Tensor, transposed: bool, handle: int, streamed: bool) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0 if transposed else 1]), dtype=torch.float32)


def is_training(weight: Tensor) -> bool:
    """Such a weight is streamed: it will soon change, and packing costs about as much as checking.

    A traced or exported graph is mostly for inference, whatever the mode in which it was made.
    """
    is_recorded = torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return weight.requires_grad and torch.is_grad_enabled() and not is_recorded


def keep_for_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.transposed, ctx.handle, ctx.streamed = inputs
    ctx.patch = find_patch(ctx.handle)  # the graph may outlive the model
    # Only the weight's gradient needs x, so a frozen layer doesn't keep it.
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def linear_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    grad_x = grad_weight = None
    if ctx.needs_input_grad[0] and is_plain_gradient(grad):
        grad_x = linear(grad, weight, not ctx.transposed, ctx.handle, ctx.streamed)
    elif ctx.needs_input_grad[0]:
        grad_x = grad.float() @ (weight if ctx.transposed else weight.T).float()
    if ctx.needs_input_grad[1]:
        grad_weight = weight_gradient(x, grad, ctx.transposed, ctx.handle)
        if not torch.compiler.is_compiling():
            heap.note_gradient(4 * weight.numel())
    return grad_x, grad_weight, None, None, None


def weight_gradient(x: Tensor, grad: Tensor, transposed: bool, handle: int) -> Tensor:
    left, right = (grad, x) if transposed else (x, grad)
    if not is_plain_gradient(grad):
        return left.float().T @ right.float()
    result: Tensor = matmul(padded(left).T, padded(right), handle)
    return result


linear.register_autograd(linear_gradients, setup_context=keep_for_linear)


@torch.library.custom_op("pumice::matmul", mutates_args=(), device_types="cpu")
def matmul(a: Tensor, b: Tensor, handle: int) -> Tensor:
    """`a @ b` in float32, for matrices or equal batches of them."""
    refuse_forward_mode()
    result: Tensor = find_patch(handle).engine.product(a, b)
    return result


@matmul.register_fake
def _(a: Tensor, b: Tensor, handle: int) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=torch.float32)


def _keep_for_matmul(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, ctx.handle = inputs
    ctx.patch = find_patch(ctx.handle)
    ctx.save_for_backward(a, b)


def _matmul_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    is_ours, grad = is_plain_gradient(grad), grad.contiguous()

    def product(left: Tensor, right: Tensor) -> Any:
        return matmul(left, right, ctx.handle) if is_ours else left.float() @ right.float()

    grad_a = product(grad, b.mT) if ctx.needs_input_grad[0] else None
    grad_b = product(a.mT, grad) if ctx.needs_input_grad[1] else None
    return grad_a, grad_b, None


matmul.register_autograd(_matmul_gradients, setup_context=_keep_for_matmul)


def result_dtype(*operands: Tensor) -> torch.dtype | None:
    """The type that PyTorch gives a product of these, or None if the device can't take them."""
    if not all(is_plain(operand) for operand in operands):
        return None
    if torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu")
    dtypes = {operand.dtype for operand in operands}
    return dtypes.pop() if len(dtypes) == 1 else None
