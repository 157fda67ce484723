"""Says what runs where in a model, and why."""

import re
from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from pumice.torch.install import check_is_module, obstacles, patches_for
from pumice.torch.patch import patch_of

_SIDES = ("npu_macs", "cpu_macs")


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

    @property
    def npu_share(self) -> float:
        """The share of all its layers' MACs that ran on the NPU."""
        on_npu = sum(layer.npu_macs for layer in self.layers)
        return on_npu / (on_npu + sum(layer.cpu_macs for layer in self.layers) or 1)

    def __repr__(self) -> str:
        alike = defaultdict(list)
        for layer in self.layers:
            pattern = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", layer.name) or "(the model)"
            alike[pattern, layer.kind, layer.place, layer.reason].append(layer)
        rows = [("module", "kind", "count", "runs on", "NPU MACs", "CPU MACs", "why")]
        for (pattern, kind, place, reason), layers in alike.items():
            on_npu, on_cpu = (f"{sum(vars(x)[side] for x in layers):,}" for side in _SIDES)
            rows.append((pattern, kind, str(len(layers)), place, on_npu, on_cpu, reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        title = f"Offloaded to {self.device}." if self.device else "Not offloaded."
        ending = (
            f"{self.npu_share:.1%} of these MACs, counted over forward passes, ran on the NPU. "
            "Everything else runs in PyTorch."
        )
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
