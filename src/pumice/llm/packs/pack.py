"""A model in one file: its packed matrices, its other tensors, and its folder's small files."""

import json
from pathlib import Path

import numpy as np

from pumice.errors import ModelError
from pumice.host.types import Floats
from pumice.llm.packs.matrices import QUANTS, Matrices, RoundedRows, fault_of
from pumice.nn.decoder import EMBEDDING, HEAD
from pumice.nn.loader import Listing, Table
from pumice.runtime.packs.safetensors import MALFORMED
from pumice.runtime.packs.weights import WeightReader
from pumice.store.small import MAX_FILE_BYTES, SMALL_FILES, Bundled


class Pack:
    """An open model pack, which stands in for a folder and its `Checkpoint`."""

    def __init__(self, path: Path) -> None:
        self.file = file = WeightReader(path)
        if (kind := file.about.get("kind")) == "weights":
            raise ModelError(f"{path} holds weights, but no model. Give one from `pumice pack`.")
        if kind != "model":
            raise file.too_new(f"the kind {kind!r}")
        try:
            self.quant = file.about["quant"]
            source = json.loads(file.about["source"])
            self.source_name = str(source["name"])
            self.source_digests = dict(source["sha256"])
            self.adapter_name = source.get("adapter")
        except MALFORMED:
            raise file.damaged("it doesn't say what it was packed from") from None
        if self.quant not in QUANTS:
            raise file.too_new(f"quant={self.quant!r}")
        self.matrices = Matrices.of_file(file)
        present = (name for name in SMALL_FILES if f"files/{name}" in file.entries)
        self.files = Bundled(path, {name: self._small_file(name) for name in present})
        if "config.json" not in self.files.contents:
            raise file.damaged("it lacks config.json")

    def check_quant(self, quant: str | None) -> str:
        """Its own precision, unless another was asked for."""
        if quant not in (None, self.quant):
            raise ModelError(
                f"{self.file.path} is packed as {self.quant}, so it can't run as {quant}. "
                f"Leave quant (--quant) out, or use the model that it is from, {self.source_name}."
            )
        return self.quant

    def refuse_calibration(self, is_given: bool) -> None:
        if is_given:
            raise ModelError(
                f"{self.file.path} is a pack, whose weights are rounded already. Give "
                "--calibration and --share-8bit with the model that it is from, "
                f"{self.source_name}."
            )

    def require(self, tensors: Listing) -> None:
        """Checks that it has the config's tensors, before any time is spent on one."""
        if fault := fault_of(self.file.forms, tensors, self.quant):
            raise self.file.damaged(fault)
        for name, shape in tensors.shapes.items():
            if name not in tensors.matrices and self._plain_shape(name) != shape:
                raise self.file.damaged(f"'{name}' isn't of the shape that its config calls for")

    @property
    def formats(self) -> dict[str, str]:
        return {name: form.quant or "" for name, form in self.file.forms.items()}

    def read(self, name: str) -> Floats:
        """A matrix as a checkpoint has it, but rounded."""
        return self.file.matrix(name).values()

    def table(self, name: str) -> Table:
        if self._is_head(name):
            return RoundedRows(self.file.matrix(HEAD))
        return self.file.read(f"tensors/{name}")

    def table_bytes(self, name: str) -> int:
        return self.file.spec(f"tiles/{HEAD}" if self._is_head(name) else f"tensors/{name}").nbytes

    def float32(self, name: str) -> Floats:
        return self.file.read(f"tensors/{name}").astype(np.float32)

    def _is_head(self, name: str) -> bool:
        return name == EMBEDDING and self.matrices.embeds_by_head

    def _plain_shape(self, name: str) -> tuple[int, ...]:
        if self._is_head(name):
            return self.file.forms[HEAD].shape[::-1]
        dtype, shape = self.file.spec(f"tensors/{name}")
        if dtype.kind == "u":
            raise self.file.damaged(f"'{name}' isn't of a float type")
        return shape

    def _small_file(self, name: str) -> bytes:
        if self.file.spec(f"files/{name}").nbytes > MAX_FILE_BYTES:
            raise self.file.damaged(f"its {name} is larger than {MAX_FILE_BYTES >> 20} MiB")
        return self.file.read(f"files/{name}").tobytes()
