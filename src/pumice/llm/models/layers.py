"""The layers that hold weights, and the loader that makes them from a checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pumice import ops
from pumice.compiler.graph import Tensor
from pumice.runtime.weight import Weight


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Weight
    bias: NDArray[np.float32] | None

    def __call__(self, x: Tensor) -> Tensor:
        product = x @ self.weight
        return product if self.bias is None else product + self.bias


@dataclass(frozen=True, eq=False)
class RMSNorm:
    weight: NDArray[np.float32]
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        normed: Tensor = ops.rms_norm(x, self.weight, self.eps)
        return normed


class Table(Protocol):
    """A tensor whose rows are looked up by number."""

    def __getitem__(self, rows: Sequence[int], /) -> NDArray[Any]: ...


class Tensors(Protocol):
    """A checkpoint or a pack."""

    def read(self, name: str) -> NDArray[Any]: ...

    def table(self, name: str) -> Table: ...

    def float32(self, name: str) -> NDArray[np.float32]: ...


@dataclass(frozen=True)
class Loader:
    """Makes layers from the tensors whose names start with `prefix`."""

    checkpoint: Tensors
    pack: Callable[[Sequence[str]], Weight]
    """Makes the named matrices resident, side by side."""
    prefix: str = ""

    def within(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def linear(self, *names: str, bias: bool = False) -> Linear:
        """One matmul for all the named layers, with their outputs side by side."""
        weight = self.pack([f"{self.prefix}{name}.weight" for name in names])
        if not bias:
            return Linear(weight, None)
        return Linear(weight, np.concatenate([self.float32(f"{name}.bias") for name in names]))

    def norm(self, name: str, eps: float) -> RMSNorm:
        return RMSNorm(self.float32(f"{name}.weight"), eps)

    def float32(self, name: str) -> NDArray[np.float32]:
        return self.checkpoint.float32(self.prefix + name)
