"""Writes a model folder as a pack, one tensor at a time and without a device."""

import json
import os
from contextlib import closing
from pathlib import Path

import numpy as np

from pumice.errors import ModelError
from pumice.llm.engine.sequence import Progress
from pumice.llm.folder import Folder
from pumice.llm.packs.matrices import matrix_forms, tiles_of
from pumice.llm.packs.pack import Pack
from pumice.runtime.packs.container import Spec
from pumice.runtime.packs.weights import WeightWriter


def write_pack(
    folder: Folder, quant: str, path: Path, *, replace: bool, progress: Progress | None = None
) -> None:
    checkpoint = folder.checkpoint
    if isinstance(checkpoint, Pack):
        raise ModelError(f"{folder.path} is a pack already. Copy it, or pack its folder again.")
    parts = (each for each, stamp in checkpoint.sources.stamps.items() if stamp)
    if path.exists() and any(map(path.samefile, parts)):
        raise ValueError(f"{path} is a part of the model. Choose another file for the pack.")

    small = folder.files.contents.items()
    files = {f"files/{name}": np.frombuffer(content, np.uint8) for name, content in small}
    tensors = folder.config.tensors
    forms, shapes = matrix_forms(tensors, quant, checkpoint.dtype), tensors.shapes
    others = {name: Spec(content.dtype, content.shape) for name, content in files.items()}
    for name, shape in shapes.items():
        if name not in forms:
            others[f"tensors/{name}"] = Spec(checkpoint.dtype(name), shape)

    def writer(digests: dict[str, str]) -> closing[WeightWriter]:
        adapter = folder.adapter and _public(folder.adapter)
        source = {"name": _public(folder.name), "adapter": adapter, "sha256": digests}
        about = {"kind": "model", "quant": quant, "source": json.dumps(source)}
        return closing(WeightWriter(path, forms, about, others, replace=replace))

    with writer({}) as trial:  # the digests of a large model take minutes
        trial.require_room()
    with writer(checkpoint.digests()) as file:
        for name, content in files.items():
            file.write(name, content)
        for done, name in enumerate(shapes, 1):
            if name in forms:
                file.write_tiles(name, tiles_of(checkpoint, name, quant))
            else:
                file.write(f"tensors/{name}", checkpoint.read(name))
            if progress:
                progress(done, len(shapes))
        checkpoint.sources.require_unchanged()
        file.commit()


def _public(name: str) -> str:
    """A Hub name, or a folder's own. Packs get passed on, so the path to it stays out."""
    return os.path.basename(name) if os.path.isabs(name) else name
