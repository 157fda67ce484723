"""Says what runs where in a model, and why."""

import re
from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from pumice.torch.install import check_is_module, obstacles, patches_for
from pumice.torch.patch import patch_of


@dataclass(frozen=True)
class Layer:
    """MACs are counted over the forward passes since `offload`, in the layers that it changed."""

    name: str
    kind: str
    place: str
    """NPU or CPU."""
    reason: str
    npu_macs: int = 0
    cpu_macs: int = 0


@dataclass(frozen=True, repr=False)
class Report:
    """Made by `report`. Print it for a table."""

    device: str | None
    """A description, or None if the model is not offloaded."""
    layers: tuple[Layer, ...]

    def __repr__(self) -> str:
        alike = defaultdict(list)
        for layer in self.layers:
            pattern = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", layer.name) or "(the model)"
            alike[pattern, layer.kind, layer.place, layer.reason].append(layer)
        rows = [("module", "kind", "count", "runs on", "NPU MACs", "why")]
        for (pattern, kind, place, reason), layers in alike.items():
            macs = sum(layer.npu_macs for layer in layers)
            rows.append((pattern, kind, str(len(layers)), place, f"{macs:,}", reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        title = f"Offloaded to {self.device}." if self.device else "Not offloaded."
        ending = "MACs are counted over forward passes. Everything else runs in PyTorch."
        return "\n".join([title, *lines, ending])


def report(model: nn.Module) -> Report:
    """Lists the modules that multiply matrices or that pumice replaces, with their places."""
    check_is_module(model)
    names = {module: name for name, module in model.named_modules()}
    device, layers = None, []
    for module, obstacle in obstacles(model):
        name, kind = names[module], type(module).__name__
        if patch := patch_of(module):
            device = patch.engine.device
            offloaded, reason = patch.placement()
            if offloaded and device.cores:
                layers.append(Layer(name, kind, "NPU", reason, patch.npu_macs, patch.cpu_macs))
            else:
                layers.append(Layer(name, kind, "CPU", reason, 0, patch.npu_macs + patch.cpu_macs))
        elif reason := obstacle or _why_unpatched(module):
            layers.append(Layer(name, kind, "CPU", reason))
    return Report(device.describe() if device else None, tuple(layers))


def _why_unpatched(module: nn.Module) -> str:
    if not any(kind.method == "forward" for kind in patches_for(module)):
        return ""
    if "forward" in vars(module):
        return "something else has replaced its forward"
    return "offload has not seen it"
