"""A model's inputs: what it asks of them, and how a feed becomes a function's arguments."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx

from pumice.graph.arrays import as_array
from pumice.graph.node import Tensor
from pumice.host.types import Array
from pumice.onnx.elements import element_type, type_name
from pumice.onnx.fold import check_size, constant
from pumice.onnx.read import Model
from pumice.onnx.trace import Network, SteeredBy

_T = TypeVar("_T")


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A free dimension of its shape is a name, or None."""

    name: str
    shape: list[int | str | None]
    type: str


def described(value: onnx.ValueInfoProto) -> NodeArg:
    tensor = value.type.tensor_type
    shape = [
        each.dim_value
        if each.HasField("dim_value") and each.dim_value >= 0
        else each.dim_param or None
        for each in tensor.shape.dim
    ]
    return NodeArg(value.name, shape, f"tensor({type_name(tensor.elem_type)})")


class Input:
    """What the model asks of one of its inputs."""

    def __init__(self, value: onnx.ValueInfoProto) -> None:
        self.name, self.described = value.name, described(value)
        self.dtype = element_type(value.type.tensor_type.elem_type)
        self._has_rank = value.type.tensor_type.HasField("shape")

    @property
    def is_fixed(self) -> bool:
        return self._has_rank and all(isinstance(size, int) for size in self.described.shape)

    def blank(self, shape: Any = None) -> Array:
        """Zeros, by default of its own shape."""
        shape = self.described.shape if shape is None else shape
        check_size(math.prod(shape), self.dtype.itemsize)
        return np.zeros(shape, self.dtype)

    def checked(self, given: Any) -> Array:
        array = np.asarray(given, self.dtype) if isinstance(given, list) else as_array(given)
        if array.dtype.newbyteorder("=") != self.dtype:
            raise TypeError(
                f"the input {self.name!r} takes {self.dtype}, not {array.dtype}: "
                f"cast it with .astype({self.dtype.name!r})"
            )
        wanted = self.described.shape
        pairs = zip(wanted, array.shape, strict=False)
        fits = len(wanted) == array.ndim and all(n == m for n, m in pairs if isinstance(n, int))
        if self._has_rank and not fits:
            raise ValueError(
                f"the input {self.name!r} has the shape {wanted}, not {list(array.shape)}"
            )
        return np.asarray(array, self.dtype, order="C")


def _as_text(array: Array) -> str:
    """A compiled function is traced again for each string that it is given."""
    return json.dumps([array.shape, array.tobytes().hex()])


class Function:
    """A model as a function that can be traced. It takes the inputs in the file's order."""

    def __init__(self, model: Model, pack: Callable[[Array], Any] | None = None) -> None:
        self.inputs = [Input(value) for value in model.inputs]
        self._network = Network(model, pack)
        self._steering: set[str] = set()

    def __call__(self, *arguments: Tensor | str) -> list[Tensor]:
        tensors = {}
        for known, given in zip(self.inputs, arguments, strict=True):
            if isinstance(given, str):
                shape, digits = json.loads(given)
                given = constant(np.frombuffer(bytes.fromhex(digits), known.dtype).reshape(shape))
            tensors[known.name] = given
        return self._network(tensors)

    def feed(self, tracer: Callable[..., _T], feeds: Mapping[str, Any]) -> _T:
        """Calls what traces this function. An input whose values it needs goes as a string."""
        names = [each.name for each in self.inputs]
        if not isinstance(feeds, Mapping) or set(feeds) != set(names):
            found = list(feeds) if isinstance(feeds, Mapping) else type(feeds).__name__
            raise ValueError(f"the model takes a dict of the inputs {names}, not {found}")
        arrays = {each.name: each.checked(feeds[each.name]) for each in self.inputs}
        while True:
            steering = self._steering
            try:
                return tracer(*(_as_text(x) if n in steering else x for n, x in arrays.items()))
            except SteeredBy as steered:
                self._steering = self._steering | steered.names
