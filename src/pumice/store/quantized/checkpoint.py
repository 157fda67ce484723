"""A quantised folder's tensors. A matrix is read as floats, or as codes if the NPU can use them."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from pumice.host.types import Array, Floats, Shape
from pumice.runtime.packs.safetensors import Entry
from pumice.store.checkpoint import Checkpoint
from pumice.store.quantized.matrix import FLOATS, Matrix, Module, Stored
from pumice.store.quantized.methods import method_of, rounds_activations
from pumice.store.settings import Settings
from pumice.store.sources import Sources

_CODES = ("qweight", "weight_packed", "weight")
# These say how the tool's own runtime rounds activations. pumice finds a scale for each token.
_OF_ACTIVATIONS = ("input_", "output_", "activation_", "k_scale", "v_scale")


class QuantizedCheckpoint(Checkpoint):
    """`settings` are its `quantization_config`. A matrix can be read once it has been required."""

    def __init__(self, folder: Path, sources: Sources, settings: Settings) -> None:
        super().__init__(folder, sources)
        self._settings, self._method = settings, method_of(settings)
        modules: dict[str, dict[str, Entry]] = defaultdict(dict)
        for name, entry in self._entries.items():
            module, _, part = name.rpartition(".")
            modules[module][part] = entry
        # By the entry of their codes, so that a tied head finds the embedding's.
        self._modules: dict[Entry, tuple[str, dict[str, Entry]]] = {}
        for module, parts in modules.items():
            codes = next((parts[part] for part in _CODES if part in parts), None)
            if codes and (codes.dtype not in (*FLOATS, "F64") or "weight_scale_inv" in parts):
                self._entries[f"{module}.weight"] = codes
                self._modules[codes] = module, parts
        self._matrices: dict[str, tuple[Shape, Stored]] = {}
        self._open_matrix: dict[str, Matrix] = {}
        self.stored_as = f"{self._method.title} weights" if self._modules else None

    def require(self, tensors: Iterable[tuple[str, Shape]]) -> None:
        for name, shape in tensors:
            if len(shape) != 2 or (entry := self._entries.get(name)) not in self._modules:
                super().require([(name, shape)])
                continue
            title, parts = self._modules[entry]
            module = Module(title, shape, parts, self.sources, {"bias"})
            self._matrices[name] = shape, self._method.open(module, self._settings)
            for part in parts.keys() - module.known:
                if not part.startswith(_OF_ACTIVATIONS):
                    raise module.refusal(f"has a '{part}', which pumice can't apply")

    def shape(self, name: str) -> Shape:
        return self._matrices[name][0] if name in self._matrices else super().shape(name)

    def dtype(self, name: str) -> np.dtype[Any]:
        return np.dtype(np.float32) if name in self._matrices else super().dtype(name)

    def read(self, name: str, rows: range | None = None) -> Array:
        if name not in self._matrices:
            return super().read(name, rows)
        shape, stored = self._matrices[name]
        rows = range(shape[0]) if rows is None else rows
        # Some tools store a matrix transposed, so it is unpacked once and kept until its last row.
        matrix = self._open_matrix.get(name) or stored.read()
        self._open_matrix = {name: matrix} if rows.stop < shape[0] else {}
        return matrix.values(rows)

    def code_bits(self, name: str) -> int:
        """Kept codes can't be rotated. At 8 bits they save nothing that would make up for that."""
        bits = self._matrices[name][1].column_bits if name in self._matrices else 0
        return bits if bits < 8 or rounds_activations(self._settings) else 0

    def codes(self, name: str) -> tuple[Array, Floats]:
        matrix = self._matrices[name][1].read()
        return matrix.codes - matrix.zeros.astype(np.int8), matrix.scales[:, 0]


def open_checkpoint(folder: Path, sources: Sources, config: Settings) -> Checkpoint:
    for part in (config, config.section("text_config")):
        if "quantization_config" in part:
            return QuantizedCheckpoint(folder, sources, part.section("quantization_config"))
    return Checkpoint(folder, sources)
