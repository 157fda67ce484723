"""Linear layers. A weight is packed at its first product, once for each way round that is used."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from pumice.torch import operators
from pumice.torch.engine import Engine, Fingerprint, Packing, fingerprint, padded
from pumice.torch.patch import Patch


class LinearPatch(Patch):
    transposed = True
    """Whether the forward product is `x @ weight.T`."""

    def __init__(self, module: nn.Module, engine: Engine) -> None:
        super().__init__(module, engine)
        self.packings: dict[tuple[bool, int | None], Packing] = defaultdict(Packing)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) + len(kwargs) != 1:
            return self.__wrapped__(*args, **kwargs)
        (x,) = (*args, *kwargs.values())
        weight, bias = self.parameters()
        dtype = operators.result_dtype(x, weight)
        if dtype is None or x.shape[-1:] != (weight.shape[int(self.transposed)],):
            result = self.__wrapped__(x)  # which raises PyTorch's own error, if it is one
            self.cpu_macs += result.numel() * weight.shape[int(self.transposed)]
            return result
        self.npu_macs += math.prod(x.shape[:-1]) * weight.numel()
        return self.project(x, weight, bias, dtype)

    def parameters(self) -> tuple[Tensor, Tensor | None]:
        module: Any = self.module
        return module.weight, module.bias

    def project(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        y: Tensor = operators.linear(
            x.reshape(-1, x.shape[-1]), weight, self.transposed, self.handle
        )
        if bias is not None:
            y += bias
        return y.to(dtype).view(*x.shape[:-1], -1)

    def multiply(
        self,
        x: Tensor,
        weight: Tensor,
        transposed: bool,
        first: int | None = None,
        state: Fingerprint | None = None,
    ) -> Tensor:
        """The product with the weight, or with a part of it that starts at row `first`.

        `state` is the fingerprint of the values that are wanted, if it is known.
        """
        matrix, packing = weight.T if transposed else weight, self.packings[transposed, first]
        y = self.engine.weight_product(padded(x), matrix, packing, state or fingerprint(weight))
        return y.resize_(len(x), y.shape[1])

    def placement(self) -> tuple[bool, str]:
        weight, _ = self.parameters()
        if operators.result_dtype(weight) is None:
            return False, f"the NPU takes no {weight.dtype} weight on {weight.device}"
        if any(packing.streamed for packing in self.packings.values()):
            return True, "weight streamed, as the device is full"
        if not any(packing.weight for packing in self.packings.values()):
            return True, "not called yet"
        return True, "weight resident"


class Conv1DPatch(LinearPatch):
    """GPT-2's linear layer, which stores its weight the other way round."""

    transposed = False
