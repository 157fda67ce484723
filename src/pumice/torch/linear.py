"""Linear layers. A weight that trains is packed for each product. Any other stays on the device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from pumice.runtime.device import keep_more_programs
from pumice.torch import operators
from pumice.torch.engine import Engine, Fingerprint, Packing, fingerprint, padded
from pumice.torch.fallback import has_old_backward_hook, hooks
from pumice.torch.patch import Patch, patch_of


class LinearPatch(Patch):
    transposed = True
    """Whether the forward product is `x @ weight.T`."""

    def __init__(self, module: nn.Module, engine: Engine) -> None:
        super().__init__(module, engine)
        self.packings: dict[tuple[bool, int | None], Packing] = defaultdict(Packing)
        self.has_trained = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) + len(kwargs) != 1:
            return self.__wrapped__(*args, **kwargs)
        (x,) = (*args, *kwargs.values())
        if self.is_overruled:
            result = self.__wrapped__(x)
            self.cpu_macs += result.numel() * x.shape[-1]
            return result
        module: Any = self.module
        # Each is read once, since a parametrization such as spectral_norm runs at every read.
        weight, bias = module.weight, module.bias
        dtype = operators.result_dtype(x, weight)
        fits = dtype is not None and x.shape[-1:] == (weight.shape[int(self.transposed)],)
        if dtype is None or not fits or has_old_backward_hook(module):
            result = self.in_pytorch(x, weight, bias)  # which raises PyTorch's error, if any
            self.cpu_macs += result.numel() * weight.shape[int(self.transposed)]
            return result
        self.npu_macs += math.prod(x.shape[:-1]) * weight.numel()
        return self.project(x, weight, bias, dtype)

    def in_pytorch(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(x, weight if self.transposed else weight.T, bias)

    def project(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        y = self.linear(x.reshape(-1, x.shape[-1]), weight)
        if bias is not None:
            y += bias
        # Not a view: an in-place op on a view, such as a ReLU, makes autograd skip its hooks.
        result: Tensor = torch.ops.aten._unsafe_view(y.to(dtype), (*x.shape[:-1], y.shape[1]))
        return result

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        streamed = operators.is_training(weight)
        result: Tensor = operators.linear(x, weight, self.transposed, self.handle, streamed)
        return result

    def stream(self, x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        """The product with the weight's present values, of which the device keeps nothing."""
        if not self.has_trained:
            keep_more_programs(self.engine.device, self)
        self.has_trained = True
        y = self.engine.product(padded(x), weight.T if transposed else weight)
        return y.resize_(len(x), y.shape[1])

    def multiply(
        self,
        x: Tensor,
        weight: Tensor,
        transposed: bool,
        first: int | None = None,
        state: Fingerprint | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """The product with the weight, or with a part of it that starts at row `first`.

        `state` is the fingerprint of the values that are wanted, if it is known. `out` is
        for an x that needs no padding.
        """
        matrix, packing = weight.T if transposed else weight, self.packings[transposed, first]
        y = self.engine.weight_product(
            padded(x), matrix, packing, state or fingerprint(weight), out
        )
        return y.resize_(len(x), y.shape[1])

    def placement(self) -> tuple[bool, str]:
        module: Any = self.module
        is_computed = parametrize.is_parametrized(module, "weight")  # reading it could change it
        weight = next(module.parameters(), None) if is_computed else module.weight
        if weight is not None and operators.result_dtype(weight) is None:
            kind = f"{weight.dtype} {type(weight).__name__}"
            return False, f"the NPU takes no {kind} on {weight.device} as a weight"
        if self.cpu_macs and not self.npu_macs:
            return False, "every call so far needed PyTorch's own code"
        others = "; some calls needed PyTorch's own code" if self.cpu_macs else ""
        if any(packing.streamed for packing in self.packings.values()):
            return True, "weight streamed, as the device is full" + others
        if not any(packing.weight for packing in self.packings.values()):
            trains = "weight streamed, as it trains" + others
            return True, trains if self.has_trained else "not called yet"
        return True, "weight resident" + others


def side_by_side(layers: Sequence[nn.Module], x: Tensor) -> Sequence[Tensor]:
    """Each layer's result. Thin layers that train share their products, so that x moves once."""
    patches: list[Any] = [patch_of(layer) for layer in layers]
    if any(type(patch) is not LinearPatch or patch.is_overruled for patch in patches):
        return [layer(x) for layer in layers]
    weights: list[Any] = [layer._parameters.get("weight") for layer in layers]
    is_simple = all(
        weight is not None
        and weight.shape[1:] == x.shape[-1:]
        and operators.is_training(weight)
        and layer._parameters.get("bias", weight) is None
        and not hooks(layer)
        for layer, weight in zip(layers, weights, strict=True)
    )
    if not is_simple or (dtype := operators.result_dtype(x, *weights)) is None:
        return [layer(x) for layer in layers]
    for patch, weight in zip(patches, weights, strict=True):
        patch.npu_macs += math.prod(x.shape[:-1]) * weight.numel()
    y: Tensor = patches[0].project(x, torch.cat(weights), None, dtype)
    for patch in patches[1:]:
        patch.has_trained = True
    return y.split_with_sizes([len(weight) for weight in weights], -1)


class Conv1DPatch(LinearPatch):
    """GPT-2's linear layer, which stores its weight the other way round."""

    transposed = False
