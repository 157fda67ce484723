"""Convolutions, as the product of each window of the input with the weight.

PyTorch cuts the windows out, and knows the gradient of that. So the three products of training are
those of a linear layer, on the same resident weight.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format

from pumice.torch import operators
from pumice.torch.engine import padded
from pumice.torch.fallback import has_old_backward_hook
from pumice.torch.linear import LinearPatch

_MOST_VALUES = 1 << 24  # in the windows of one product, unless a single line has more
_THINNEST_GROUP = 16  # outputs, which fill one group of the NPU's columns
_OWN_ARITHMETIC = {kind._conv_forward for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d)}


class ConvPatch(LinearPatch):
    """Of any convolution of PyTorch's. Those that stay with PyTorch are only counted."""

    @property
    def _objection(self) -> str:
        module: Any = self.module
        if module.transposed:
            return "transposed convolutions stay with PyTorch"
        if type(module)._conv_forward not in _OWN_ARITHMETIC:
            return "its class has a forward of its own"
        is_thin = module.groups > 1 and module.out_channels < _THINNEST_GROUP * module.groups
        return "its groups are too thin to repay moving their windows" if is_thin else ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module
        x: Any = next(iter((*args, *kwargs.values())), None)
        if len(args) + len(kwargs) != 1 or self._objection or self.is_overruled:
            return self._counted(x, self.__wrapped__(*args, **kwargs))
        weight, bias = module.weight, module.bias
        dtype = operators.result_dtype(*(each for each in (x, weight, bias) if each is not None))
        if dtype is None or not self._fits(x, weight) or has_old_backward_hook(module):
            return self._counted(x, module._conv_forward(x, weight, bias))  # or PyTorch's error

        batch = x if x.dim() == weight.dim() else x[None]
        layouts = {suggest_memory_format(batch), suggest_memory_format(weight)}
        if any(pads := module._reversed_padding_repeated_twice):
            mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
            batch = nn.functional.pad(batch, pads, mode)
        y = self._convolved(batch, weight)
        self.npu_macs += y.numel() * weight[0].numel()
        y = (y if bias is None else y + bias).movedim(-1, 1)
        layout = next(iter(layouts - {torch.contiguous_format}), torch.contiguous_format)
        if x.dim() < weight.dim():
            y, layout = y[0], torch.contiguous_format
        return y.to(dtype, memory_format=layout, copy=True)

    def _counted(self, x: Any, y: Any) -> Any:
        module: Any = self.module
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            by_output = y.numel() * module.in_channels
            products = x.numel() * module.out_channels if module.transposed else by_output
            self.cpu_macs += products * math.prod(module.kernel_size) // module.groups
        return y

    def _extents(self, weight: Tensor) -> list[int]:
        module: Any = self.module
        return [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], module.dilation, strict=True)]

    def _fits(self, x: Tensor, weight: Tensor) -> bool:
        module: Any = self.module
        axes, pads = weight.dim() - 2, module._reversed_padding_repeated_twice[::-1]
        if x.dim() - axes not in (1, 2) or x.shape[-axes - 1] != weight.shape[1] * module.groups:
            return False
        sizes = [size + sum(pads[2 * i : 2 * i + 2]) for i, size in enumerate(x.shape[-axes:])]
        return all(
            size >= extent for size, extent in zip(sizes, self._extents(weight), strict=True)
        )

    def _convolved(self, x: Tensor, weight: Tensor) -> Tensor:
        """Of a padded batch, with the channels last. A large one is halved, to bound the memory."""
        module: Any = self.module
        windows, extents = x, self._extents(weight)
        for axis, (extent, stride) in enumerate(zip(extents, module.stride, strict=True)):
            windows = windows.unfold(2 + axis, extent, stride)[..., :: module.dilation[axis]]
        if windows.numel() > _MOST_VALUES and len(x) > 1:
            return torch.cat([self._convolved(half, weight) for half in x.chunk(2)])
        if windows.numel() > _MOST_VALUES and windows.shape[2] > 1:
            middle = windows.shape[2] // 2 * module.stride[0]
            halves = x[:, :, : middle - module.stride[0] + extents[0]], x[:, :, middle:]
            return torch.cat([self._convolved(half, weight) for half in halves], 1)

        windows, groups = windows.movedim(1, len(extents) + 1), module.groups
        rows = windows.reshape(-1, groups, weight[0].numel())
        if groups == 1:
            y = self.linear(rows[:, 0], weight.flatten(1))
        else:
            kernels = weight.reshape(groups, -1, rows.shape[2]).mT
            y = operators.matmul(padded(rows.transpose(0, 1)), kernels, self.handle)
            y = y[:, : len(rows)].transpose(0, 1)
        return y.reshape(*windows.shape[: len(extents) + 1], -1)

    def placement(self) -> tuple[bool, str]:
        if self._objection:
            return False, self._objection
        is_offloaded, reason = super().placement()
        is_grouped = is_offloaded and self.npu_macs and self.module.groups != 1
        return is_offloaded, "weight packed at each call, for its groups" if is_grouped else reason
