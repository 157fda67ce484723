"""Decides when PyTorch's own code must take over from an operator or a C kernel.

The operators and kernels know values and ordinary backward passes. They would drop a forward-mode
tangent, and can't see into a tensor that `vmap` or a subclass has wrapped. So a patch asks here
before it calls one, and so does each backward function.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

from pumice.errors import PumiceError

# The last two stand for plain tensors while PyTorch traces a model.
_PLAIN_CLASSES = (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def is_plain(x: Tensor) -> bool:
    """Whether x is nothing but floats in memory, with no `torch.func` transform or tangent."""
    if type(x) not in _PLAIN_CLASSES or _is_transforming():
        return False
    dense = x.layout == torch.strided and not x.is_nested and x.numel() > 0
    return dense and x.is_cpu and x.dtype in (torch.float32, torch.bfloat16, torch.float16)


def _is_transforming() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def refuse_forward_mode() -> None:
    """For operators. A graph that was traced earlier calls them without asking `is_plain`."""
    if forward_ad._current_level >= 0:
        raise PumiceError(
            "A traced or exported offloaded model has no forward-mode derivatives. "
            "Differentiate the model itself, or call pumice.torch.restore before tracing it."
        )


def is_plain_gradient(grad: Tensor) -> bool:
    """Autograd has two more kinds of tensor: batched gradients, and zeros without memory."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor(grad)
    return not is_batched and not grad._is_zerotensor() and is_plain(grad)


def suits_a_kernel(*grads: Tensor) -> bool:
    """A kernel's gradients have no graph, so they won't do under `create_graph=True`."""
    return not torch.is_grad_enabled() and all(map(is_plain_gradient, grads))


def twin_gradients(
    twin: Callable[..., Any], inputs: Sequence[Tensor | None], *grads: Tensor
) -> tuple[Tensor | None, ...]:
    """A kernel's gradients by way of its twin, which is the same arithmetic in PyTorch."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Autograd stops at these views, so the inputs' own hooks don't run an extra time.
        views = [None if x is None else x.view_as(x).float() for x in inputs]
        wanted = {i: x for i, x in enumerate(views) if x is not None and x.requires_grad}
        results = twin(*views)
        found = torch.autograd.grad(
            results, list(wanted.values()), grads, create_graph=create_graph
        )
    by_input = dict(zip(wanted, found, strict=True))
    return tuple(by_input.get(i) for i in range(len(inputs)))


def hooks(module: nn.Module) -> list[Any]:
    """All that a call of the module runs beside its `forward`, global hooks included."""
    tables = [getattr(module, name) for name in _HOOKS]
    tables += [getattr(every_module, "_global" + name) for name in _HOOKS]
    return [hook for table in tables for hook in table.values()]


def has_old_backward_hook(module: nn.Module) -> bool:
    """A hook from `register_backward_hook` gets the gradients of the module's last operator.

    So it only means the same if that operator is PyTorch's.
    """
    if module._backward_hooks and module._is_full_backward_hook is False:
        return True
    is_old = every_module._global_is_full_backward_hook is False
    return is_old and bool(every_module._global_backward_hooks)
