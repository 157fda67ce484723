"""The session: ONNX Runtime's interface to a compiled function."""

import json
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx

from pumice.errors import ModelError, RangeError
from pumice.graph.arrays import as_array
from pumice.graph.node import Tensor
from pumice.host.types import Array
from pumice.onnx.elements import element_type, type_name
from pumice.onnx.fold import check_size, constant
from pumice.onnx.read import read
from pumice.onnx.trace import Network, SteeredBy
from pumice.runtime.compiled import Compiled
from pumice.runtime.device import Device
from pumice.runtime.opening import open_device

_T = TypeVar("_T")

PRECISIONS = ("float16", "float32")


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A free dimension of its shape is a name, or None."""

    name: str
    shape: list[int | str | None]
    type: str


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _described(value: onnx.ValueInfoProto) -> NodeArg:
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
        self.name, self.described = value.name, _described(value)
        self.dtype = element_type(value.type.tensor_type.elem_type)
        self._has_rank = value.type.tensor_type.HasField("shape")

    @property
    def is_fixed(self) -> bool:
        return self._has_rank and all(isinstance(size, int) for size in self.described.shape)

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


def traceable(network: Network, inputs: Sequence[Input]) -> Callable[..., list[Tensor]]:
    def function(*arguments: Tensor | str) -> list[Tensor]:
        tensors = {}
        for known, given in zip(inputs, arguments, strict=True):
            if isinstance(given, str):
                shape, digits = json.loads(given)
                given = constant(np.frombuffer(bytes.fromhex(digits), known.dtype).reshape(shape))
            tensors[known.name] = given
        return network(tensors)

    return function


class InferenceSession:
    """Runs an ONNX model, given by its path or its bytes, as `onnxruntime.InferenceSession` does.

    `device` is a `Device`, or a name as `pumice.open` takes. By default the NPU holds floats in
    fp16 between layers, and `precision="float32"` forbids that. The last three arguments are ONNX
    Runtime's, and have no effect.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | bytes,
        device: Device | str | None = None,
        precision: str | None = None,
        *,
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
    ) -> None:
        if precision not in (None, *PRECISIONS):
            raise ValueError(f'precision is "float16", "float32" or None, not {precision!r}')
        model = read(path)
        self._description = model.description
        self._inputs = [Input(value) for value in model.inputs]
        self._outputs = [_described(value) for value in model.description.graph.output]
        self._steering: set[str] = set()
        self.device = device if isinstance(device, Device) else open_device(device)
        """The `Device` that it runs on."""
        try:
            function = traceable(Network(model, self.device.pack), self._inputs)
            self._exact = self._usual = self.device.compile(function)
            if precision != "float32":
                self._usual = self.device.compile(function, precision="float16")
            self._prepare()
        except ValueError as error:  # no shape is the caller's yet
            raise ModelError(f"can't load the model: {error}") from None

    def _prepare(self) -> None:
        """Compiles a model of fixed shapes now, so that its first run is as quick as the rest."""
        if all(each.is_fixed for each in self._inputs):
            shapes: list[Any] = [each.described.shape for each in self._inputs]
            for shape, each in zip(shapes, self._inputs, strict=True):
                check_size(math.prod(shape), each.dtype.itemsize)
            blanks = map(np.empty, shapes, [each.dtype for each in self._inputs])
            with suppress(SteeredBy, RangeError):
                self._usual.explain(*blanks)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Array]:
        """The outputs that are named, or else all of them, given an array for each input's name."""
        names = [output.name for output in self._outputs]
        if unknown := [name for name in output_names or () if name not in names]:
            raise ValueError(f"the model's outputs are {names}, and {unknown[0]!r} is not one")
        results = self._call(Compiled.__call__, input_feed)
        return [results[names.index(name)] for name in output_names or names]

    def explain(self, feeds: Mapping[str, Any]) -> str:
        """Says where each node of such a run goes and why, without running it."""
        return self._call(Compiled.explain, feeds)

    def _call(self, method: Callable[..., _T], feeds: Mapping[str, Any]) -> _T:
        names = [each.name for each in self._inputs]
        if not isinstance(feeds, Mapping) or set(feeds) != set(names):
            found = list(feeds) if isinstance(feeds, Mapping) else type(feeds).__name__
            raise ValueError(f"the model takes a dict of the inputs {names}, not {found}")
        arrays = {each.name: each.checked(feeds[each.name]) for each in self._inputs}
        function = self._usual
        while True:
            arguments = [_as_text(x) if n in self._steering else x for n, x in arrays.items()]
            try:
                return method(function, *arguments)
            except SteeredBy as steered:
                self._steering = self._steering | steered.names
            except RangeError:
                if function is self._exact:
                    raise
                warnings.warn(
                    "a value left the range of fp16, so the model runs again in float32, which is "
                    'slower. If that happens often, pass precision="float32"',
                    RuntimeWarning,
                    stacklevel=3,
                )
                function = self._exact

    def get_inputs(self) -> list[NodeArg]:
        return [each.described for each in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_providers(self) -> list[str]:
        """Programs ask this to learn whether arrays must be on a GPU. pumice takes NumPy's."""
        return ["PumiceExecutionProvider", "CPUExecutionProvider"]

    def get_modelmeta(self) -> ModelMetadata:
        model = self._description
        texts = model.producer_name, model.graph.name, model.domain, model.doc_string
        custom = {each.key: each.value for each in model.metadata_props}
        return ModelMetadata(*texts, model.graph.doc_string, model.model_version, custom)
