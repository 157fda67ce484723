"""Hands tensors to C kernels, which trust their sizes."""

import torch
from torch import Tensor

from pumice.host.call import Call
from pumice.torch.fallback import refuse_forward_mode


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
