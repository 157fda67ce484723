"""The automatic cache of packed matrices, which makes a model's second start quick.

An entry is a pack. Its name says whose it is, so a changed model replaces its old entry, and its
header holds the stamps of the files that it was packed from. Nothing here may fail a load: an entry
that can't be read is rebuilt, and one that can't be written is left out.

A 4-bit calibration is an entry too: a folder with its journal, which outlasts the packs made of it.
"""

import hashlib
import json
import math
import os
import re
import shutil
import stat
import threading
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from pumice.errors import PackError
from pumice.host import homes
from pumice.host.draft import sweep
from pumice.llm.calibration import Calibration
from pumice.llm.folder import Folder
from pumice.llm.packs.matrices import Matrices, fault_of
from pumice.quantize.choice import NARROW, layer_weights
from pumice.quantize.journal import SPARE_DISK_BYTES, STATE_FILE, Journal
from pumice.runtime.packs.balanced import Matrix
from pumice.runtime.packs.container import FORMAT_VERSION, Reader
from pumice.runtime.packs.safetensors import MALFORMED
from pumice.runtime.packs.weights import WeightReader, WeightWriter
from pumice.store.checkpoint import Checkpoint
from pumice.store.hub import HUB_NAME
from pumice.version import VERSION

VARIABLE = "PUMICE_CACHE_GB"

_DEFAULT_GB = 16
_NAME = re.compile(r"[0-9a-f]{32}\.pumice")
_JOURNAL_NAME = re.compile(r"[0-9a-f]{32}\.calibration")
_THREAD = "pumice-cache"


def cache_folder() -> Path:
    return homes.cache_folder() / "packs"


def cache_limit() -> int:
    """The bytes that all entries may take. Zero turns the cache off."""
    text = os.environ.get(VARIABLE) or str(_DEFAULT_GB)
    with suppress(ValueError):
        if 0 <= (size := float(text) * 1e9) < math.inf:
            return round(size)
    raise ValueError(f"${VARIABLE} is a number of gigabytes, or 0 for no cache, not {text!r}.")


class Stored(NamedTuple):
    used_at: float
    nbytes: int
    path: Path


def stored() -> list[Stored]:
    """The entries, the last used first. Other files in the folder are not the cache's."""
    found, paths = [], []
    with suppress(FileNotFoundError, NotADirectoryError):
        paths = list(cache_folder().iterdir())
    for path in paths:
        with suppress(FileNotFoundError):
            if _NAME.fullmatch(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                found.append(Stored(status.st_mtime, status.st_size, path))
            elif _JOURNAL_NAME.fullmatch(path.name) and stat.S_ISDIR(path.lstat().st_mode):
                size = sum(file.lstat().st_size for file in path.iterdir())
                found.append(Stored(path.lstat().st_mtime, size, path))
    return sorted(found, reverse=True)


def shrink(limit: int) -> list[Stored]:
    """Deletes leftovers, and the least recently used entries beyond `limit`. Returns those."""
    sweep(cache_folder())
    total, deleted = 0, []
    for entry in stored():
        total += entry.nbytes
        if total > limit or not limit:
            deleted.append(_delete(entry))
    return deleted


def about(entry: Stored) -> dict[str, str | None]:
    """Its model, adapter and precision. They are None where the header can't be read."""
    path = entry.path / STATE_FILE if entry.path.is_dir() else entry.path
    with suppress(PackError, *MALFORMED), closing(Reader(path)) as file:
        source, quant = json.loads(file.about["source"]), file.about.get("quant")
        return {"model": source["name"], "adapter": source["adapter"], "quant": quant}
    return dict.fromkeys(("model", "adapter", "quant"))


def forget(name: str) -> list[Stored]:
    """Deletes the entries of one model or adapter, or of a repository's GGUF files."""
    path = os.path.abspath(os.path.expanduser(name))

    def is_its(entry: Stored) -> bool:
        model, adapter = (about(entry)[key] or "" for key in ("model", "adapter"))
        if HUB_NAME.fullmatch(repository := model.partition(":")[0]):
            return name.lower() in (model.lower(), repository.lower()) or adapter in (name, path)
        return path == model or adapter in (name, path)

    return [_delete(entry) for entry in stored() if is_its(entry)]


def _delete(entry: Stored) -> Stored:
    if entry.path.is_dir():
        shutil.rmtree(entry.path, ignore_errors=True)
    else:
        entry.path.unlink(missing_ok=True)
    return entry


def finish_writes() -> None:
    """Waits until the entries that this process made are on the disk."""
    for thread in threading.enumerate():
        if thread.name == _THREAD and thread.is_alive():  # one that is starting can't be joined
            thread.join()


def _path_of(folder: Folder, suffix: str, *choices: object) -> Path:
    places = [os.path.realpath(name) for name in (folder.path, folder.adapter) if name]
    # Another release may round differently.
    key = json.dumps([places, *choices, FORMAT_VERSION, VERSION])
    return cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}{suffix}"


def _identity(checkpoint: Checkpoint) -> dict[str, str]:
    stamps = [[path.name, *(checkpoint.sources.stamps[path] or ())] for path in checkpoint.paths]
    # FAT has no change time, so there a copy over a file can leave its whole stamp as it was.
    samples = hashlib.sha256(b"".join(each.data for each in checkpoint.samples())).hexdigest()
    return {"stamps": json.dumps(stamps), "samples": samples}


def _title(folder: Folder, quant: str) -> dict[str, str]:
    return {"quant": quant, "source": json.dumps({"name": folder.name, "adapter": folder.adapter})}


def open_journal(folder: Folder, checkpoint: Checkpoint, calibration: Calibration) -> Journal:
    """That of this model's calibration on this text. Without room here, it stays in memory."""
    path = _path_of(folder, ".calibration", calibration.digest)
    shapes = hashlib.sha256(repr(folder.config.tensors.shapes).encode()).hexdigest()
    others = cache_limit() - layer_weights(folder.config.tensors) // 2
    if others > 0 and path.is_absolute():
        with suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if not path.exists():
                shrink(others)
            path.mkdir(0o700, exist_ok=True)
            os.utime(path)
            identity = _identity(checkpoint) | {"shapes": shapes}
            return Journal(path, identity, _title(folder, NARROW))
    return Journal()


class CacheEntry:
    """The place in the cache of one model, adapter, precision and calibration."""

    def __init__(
        self, folder: Folder, checkpoint: Checkpoint, quant: str, calibration: Calibration
    ) -> None:
        self._tensors, self._quant = folder.config.tensors, quant
        self._writer: WeightWriter | None = None
        self._path = _path_of(folder, ".pumice", quant, calibration.digest, calibration.share_8bit)
        config = hashlib.sha256(folder.files.contents["config.json"]).hexdigest()
        self._identity = _identity(checkpoint) | {"config": config}  # the input scales follow it
        self._about = _title(folder, quant) | self._identity

    def open(self) -> WeightReader | None:
        """The entry, if it is there and of the source as that is now."""
        finish_writes()
        try:
            file = WeightReader(self._path)
        except PackError:
            return None
        is_own = self._identity.items() <= file.about.items()
        if not is_own or fault_of(file.forms, self._tensors, self._quant):
            file.close()
            return None
        with suppress(OSError):
            os.utime(self._path)
        return file

    def begin(self, matrices: Matrices) -> bool:
        """Starts a new entry, if there is room for one."""
        if not self._path.is_absolute():  # the user has no home
            return False
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._path.unlink(missing_ok=True)
            about = self._about | matrices.about
            self._writer = WeightWriter(self._path, matrices.forms, about, matrices.balance_specs)
            if (others := cache_limit() - self._writer.nbytes) < 0:
                self.abandon()
                return False
            shrink(others)
            self._writer.require_room(SPARE_DISK_BYTES)
        except (OSError, PackError):
            self.abandon()
            return False
        return True

    def add(self, name: str, matrix: Matrix) -> None:
        try:
            if self._writer:
                self._writer.write_matrix(name, matrix)
        except PackError:
            self.abandon()

    def commit(self) -> None:
        """Syncing to an SD card can take minutes, so the model needn't wait. Python's exit does."""
        writer, self._writer = self._writer, None
        if writer:
            try:
                threading.Thread(target=_commit, args=[writer], name=_THREAD, daemon=False).start()
            except RuntimeError:  # there are no more threads to be had
                _commit(writer)

    def abandon(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None


def _commit(writer: WeightWriter) -> None:
    with suppress(OSError, PackError, ValueError), closing(writer):
        writer.commit()
        shrink(cache_limit())  # other processes may have added entries meanwhile
