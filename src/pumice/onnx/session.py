"""The session: ONNX Runtime's interface to a compiled function."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from pumice.errors import ModelError, RangeError
from pumice.host.types import Array
from pumice.onnx.feeds import Function, NodeArg, described
from pumice.onnx.read import read
from pumice.onnx.trace import SteeredBy
from pumice.runtime.compiled import Compiled
from pumice.runtime.device import Device
from pumice.runtime.opening import default_device, open_device

_T = TypeVar("_T")

PRECISIONS = ("float16", "float32")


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


class InferenceSession:
    """Runs an ONNX model, given by its path or its bytes, as `onnxruntime.InferenceSession` does.

    `device` is a `Device`, or a name as `pumice.open` takes. The default is that of
    `pumice.matmul`. The NPU holds floats in fp16 between layers, unless `precision="float32"`
    forbids that. The last three arguments are ONNX Runtime's, and have no effect.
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
        if not isinstance(device, Device | str | None) or isinstance(precision, list):
            raise TypeError(
                "after the path come pumice's device and precision. Give ONNX Runtime's arguments "
                "by name, as in sess_options=options, providers=[...]"
            )
        if precision not in (None, *PRECISIONS):
            raise ValueError(f'precision is "float16", "float32" or None, not {precision!r}')
        model = read(path)
        self._description = model.description
        self._outputs = [described(value) for value in model.description.graph.output]
        device = default_device() if device is None else device
        self.device = device if isinstance(device, Device) else open_device(device)
        """The `Device` that it runs on."""
        try:
            self._function = function = Function(model, self.device.pack)
            self._exact = self._usual = self.device.compile(function)
            if precision != "float32":
                self._usual = self.device.compile(function, precision="float16")
            self._prepare()
        except ValueError as error:  # no shape is the caller's yet
            raise ModelError(f"can't load the model: {error}") from None

    def _prepare(self) -> None:
        """Compiles a model of fixed shapes now, so that its first run is as quick as the rest."""
        if all(each.is_fixed for each in self._function.inputs):
            with suppress(SteeredBy, RangeError):
                self._usual.explain(*(each.blank() for each in self._function.inputs))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Array]:
        """The outputs that are named, or else all of them, given an array for each input's name."""
        names = [output.name for output in self._outputs]
        if isinstance(output_names, str):
            raise TypeError(f"give a list of the outputs' names, as in [{output_names!r}]")
        if unknown := [name for name in output_names or () if name not in names]:
            raise ValueError(f"the model's outputs are {names}, and {unknown[0]!r} is not one")
        results = self._call(Compiled.__call__, input_feed)
        return [results[names.index(name)] for name in output_names or names]

    def explain(self, feeds: Mapping[str, Any]) -> str:
        """Says where each node of such a run goes and why, without running it."""
        return self._call(Compiled.explain, feeds)

    def _call(self, method: Callable[..., _T], feeds: Mapping[str, Any]) -> _T:
        try:
            return self._function.feed(partial(method, self._usual), feeds)
        except RangeError:
            if self._usual is self._exact:
                raise
        warnings.warn(
            "a value left the range of fp16, so the model runs again in float32, which is slower. "
            'If that happens often, pass precision="float32"',
            RuntimeWarning,
            stacklevel=3,
        )
        return self._function.feed(partial(method, self._exact), feeds)

    def get_inputs(self) -> list[NodeArg]:
        return [each.described for each in self._function.inputs]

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
