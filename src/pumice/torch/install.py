"""Decides what becomes of each module of a model, and puts that in place or takes it away."""

import sys
from collections.abc import Iterator
from typing import TypeVar

from torch import nn

from pumice.runtime.device import Device
from pumice.torch.attention import AttentionPatch
from pumice.torch.convolution import ConvPatch
from pumice.torch.engine import engine_for
from pumice.torch.linear import LinearPatch
from pumice.torch.patch import Patch, forward_mentions

M = TypeVar("M", bound=nn.Module)

_CONVOLUTIONS = {
    kind.forward
    for kind in (
        nn.Conv1d,
        nn.Conv2d,
        nn.Conv3d,
        nn.ConvTranspose1d,
        nn.ConvTranspose2d,
        nn.ConvTranspose3d,
    )
}


def offload(model: M, device: Device | str | None = None) -> M:
    """Makes a model's linear layers, convolutions and attention run on the NPU, and returns it.

    The model changes in place, and its parameters stay PyTorch's own. `device` is an open Device
    or a name for `pumice.open`; the default is that of `pumice.matmul`. Offloading again takes in
    layers that were added since.
    """
    check_is_module(model)
    engine = engine_for(device)
    restore(model)
    for module, obstacle in obstacles(model):
        for kind in [] if obstacle else patches_for(module):
            if kind.method not in vars(module):
                kind(module, engine).install()
    return model


def restore(model: M) -> M:
    """Undoes `offload`, which frees the model's memory on the device. Returns the model."""
    check_is_module(model)
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, Patch) and name == value.method:
                value.remove()
    return model


def check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        cure = ": pass its .model" if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}{cure}")


def patches_for(module: nn.Module) -> list[type[Patch]]:
    if type(module).forward is nn.Linear.forward:
        return [LinearPatch]
    if type(module).forward in _CONVOLUTIONS:
        return [ConvPatch]
    if "transformers" in sys.modules:  # it takes seconds to import, and else has no module here
        from pumice.torch import huggingface

        if found := huggingface.patches_for(module):
            return found
    return [AttentionPatch] if forward_mentions(module, "scaled_dot_product_attention") else []


def obstacles(model: nn.Module) -> Iterator[tuple[nn.Module, str | None]]:
    """Each module, and why its products stay with PyTorch if they do."""
    inherited: dict[nn.Module, str] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            inherited[module.out_proj] = "MultiheadAttention multiplies by this weight itself"
        yield module, inherited.get(module) or _obstacle(name, module)


def _obstacle(name: str, module: nn.Module) -> str | None:
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase | nn.Bilinear):
        return "PyTorch runs it as one function"
    if not isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
        return None
    if {"lora_A", "lora_B"} & set(name.split(".")):
        return "a LoRA factor is too thin to repay moving its input"
    if type(module).forward not in (nn.Linear.forward, *_CONVOLUTIONS):
        return "its class has a forward of its own"
    return None
