"""Writes a model folder as a pack, one tensor at a time."""

import json
import os
from contextlib import closing
from pathlib import Path

import numpy as np

from pumice.errors import ModelError
from pumice.llm.calibration import Calibration
from pumice.llm.engine.sequence import Progress
from pumice.llm.folder import Folder
from pumice.llm.packs.matrices import Matrices, matrix_forms
from pumice.llm.packs.pack import Pack
from pumice.llm.rounding import round_model
from pumice.nn.decoder import EMBEDDING
from pumice.runtime.device import Device
from pumice.runtime.packs.container import Spec
from pumice.runtime.packs.weights import WeightWriter


def write_pack(
    folder: Folder,
    quant: str,
    path: Path,
    *,
    replace: bool,
    progress: Progress | None = None,
    calibration: Calibration | None = None,
    device: Device | None = None,
) -> None:
    """Only a calibration uses the device, and without one it runs on the CPU."""
    folder.require_task("generate")
    checkpoint = folder.checkpoint
    if isinstance(checkpoint, Pack):
        raise ModelError(f"{folder.path} is a pack already. Copy it, or pack its folder again.")
    parts = (each for each, stamp in checkpoint.sources.stamps.items() if stamp)
    if path.exists() and any(map(path.samefile, parts)):
        raise ValueError(f"{path} is a part of the model. Choose another file for the pack.")

    small = folder.files.contents.items()
    files = {f"files/{name}": np.frombuffer(content, np.uint8) for name, content in small}
    tensors, calibration = folder.config.tensors, calibration or Calibration()

    def stored(matrices: Matrices) -> list[str]:
        return [name for name in tensors.shapes if name != EMBEDDING or not matrices.embeds_by_head]

    def writer(matrices: Matrices, digests: dict[str, str]) -> closing[WeightWriter]:
        others = {name: Spec(content.dtype, content.shape) for name, content in files.items()}
        for name in stored(matrices):
            if name not in matrices.forms:
                others[f"tensors/{name}"] = Spec(checkpoint.dtype(name), tensors.shapes[name])
        adapter = folder.adapter and _public(folder.adapter)
        source = {"name": _public(folder.name), "adapter": adapter, "sha256": digests}
        about = {"kind": "model", "quant": quant, "source": json.dumps(source), **matrices.about}
        others |= matrices.balance_specs
        return closing(WeightWriter(path, matrices.forms, about, others, replace=replace))

    formats = folder.formats(quant, calibration.share_8bit)
    expected = Matrices(matrix_forms(tensors, formats, checkpoint.dtype), NotImplemented)
    with writer(expected, {}) as trial:  # digests and a calibration take minutes
        trial.require_room()
    digests = checkpoint.digests()
    matrices = round_model(folder, checkpoint, quant, calibration, device)
    with writer(matrices, digests) as file:
        for name, content in files.items():
            file.write(name, content)
        for done, name in enumerate(names := stored(matrices), 1):
            if name in matrices.forms:
                file.write_matrix(name, matrices.read(name))
            else:
                file.write(f"tensors/{name}", checkpoint.read(name))
            if progress:
                progress(done, len(names))
        checkpoint.sources.require_unchanged()
        file.commit()


def _public(name: str) -> str:
    """A Hub name, or a folder's own. Packs get passed on, so the path to it stays out."""
    return os.path.basename(name) if os.path.isabs(name) else name
