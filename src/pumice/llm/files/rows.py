"""A tensor that stays in a checkpoint's file, and is read a few rows at a time.

A mapping would give another model's values, or SIGBUS, once someone copied over the file.
"""

import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pumice.errors import ModelError
from pumice.host.types import Array
from pumice.llm.files.stamps import Stamp
from pumice.runtime.packs.safetensors import DTYPES, Entry


class CheckpointRows:
    """`known` has the stamp of each file whose content the rest of the model is from."""

    def __init__(self, file: BinaryIO, entry: Entry, known: Mapping[Path, Stamp]) -> None:
        self._descriptor, self._entry, self._known = os.dup(file.fileno()), entry, known
        weakref.finalize(self, os.close, self._descriptor)
        self._opened = self._version()

    def __getitem__(self, indices: Sequence[int]) -> Array:
        entry = self._entry
        rows = np.empty((len(indices), *entry.shape[1:]), DTYPES[entry.dtype])
        whole = True
        try:
            for row, index in zip(rows, indices, strict=True):
                offset = entry.start + range(entry.shape[0])[index] * row.nbytes
                whole &= (
                    os.preadv(self._descriptor, [row.view(np.uint8).data], offset) == row.nbytes
                )
            version = self._version()
        except OSError as error:
            raise ModelError(f"Can't read {entry.path}: {error.strerror}.") from error
        known = self._known[entry.path]
        if not whole or version not in (self._opened, (known.size, known.modified_ns)):
            raise ModelError(f"{entry.path} was modified while in use. Load the model again.")
        return rows

    def _version(self) -> tuple[int, int]:
        """Without the change time, which renaming, deleting and chmod move too."""
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
