"""The automatic cache of packed matrices, which makes a model's second start quick.

An entry is a pack. Its name says whose it is, so a changed model replaces its old entry, and its
header holds the stamps of the files that it was packed from. Nothing here may fail a load: an entry
that can't be read is rebuilt, and one that can't be written is left out.
"""

import hashlib
import json
import math
import os
import re
import stat
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from pumice.compiler.tiles import Tiles
from pumice.errors import PackError
from pumice.host.draft import sweep
from pumice.llm.folder import Folder
from pumice.runtime.packs.container import FORMAT_VERSION
from pumice.runtime.packs.weights import WeightForm, WeightReader, WeightWriter
from pumice.store.checkpoint import Checkpoint
from pumice.version import VERSION

VARIABLE = "PUMICE_CACHE_GB"

_DEFAULT_GB = 16
_SPARE_DISK_BYTES = 10**9
_NAME = re.compile(r"[0-9a-f]{32}\.pumice")
_THREAD = "pumice-cache"


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not home.is_absolute():
        home = Path(os.path.expanduser("~/.cache"))
    return home / "pumice" / "packs"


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
    return sorted(found, reverse=True)


def shrink(limit: int) -> list[Stored]:
    """Deletes leftovers, and the least recently used entries beyond `limit`. Returns those."""
    sweep(cache_folder())
    total, deleted = 0, []
    for entry in stored():
        total += entry.nbytes
        if total > limit or not limit:
            entry.path.unlink(missing_ok=True)
            deleted.append(entry)
    return deleted


def finish_writes() -> None:
    """Waits until the entries that this process made are on the disk."""
    for thread in threading.enumerate():
        if thread.name == _THREAD and thread.is_alive():  # one that is starting can't be joined
            thread.join()


class CacheEntry:
    """The place in the cache of one model, adapter and precision."""

    def __init__(
        self, folder: Folder, checkpoint: Checkpoint, forms: Mapping[str, WeightForm], quant: str
    ) -> None:
        self._forms = forms
        self._writer: WeightWriter | None = None
        places = [os.path.realpath(name) for name in (folder.path, folder.adapter) if name]
        # Another release may round differently.
        key = json.dumps([places, quant, FORMAT_VERSION, VERSION])
        self._path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pumice"
        stamps = [
            [path.name, *(checkpoint.sources.stamps[path] or ())] for path in checkpoint.paths
        ]
        # FAT has no change time, so there a copy over a file can leave its whole stamp as it was.
        samples = hashlib.sha256(b"".join(each.data for each in checkpoint.samples())).hexdigest()
        source = {"name": folder.name, "adapter": folder.adapter}
        self._identity = {"stamps": json.dumps(stamps), "samples": samples}
        self._about = {"quant": quant, "source": json.dumps(source), **self._identity}

    def open(self) -> WeightReader | None:
        """The entry, if it is there and of the source as that is now."""
        finish_writes()
        try:
            file = WeightReader(self._path)
        except PackError:
            return None
        if not self._identity.items() <= file.about.items() or file.forms != self._forms:
            file.close()
            return None
        with suppress(OSError):
            os.utime(self._path)
        return file

    def begin(self) -> bool:
        """Starts a new entry, if there is room for one."""
        if not self._path.is_absolute():  # the user has no home
            return False
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._path.unlink(missing_ok=True)
            self._writer = WeightWriter(self._path, self._forms, self._about)
            if (others := cache_limit() - self._writer.nbytes) < 0:
                self.abandon()
                return False
            shrink(others)
            self._writer.require_room(_SPARE_DISK_BYTES)
        except (OSError, PackError):
            self.abandon()
            return False
        return True

    def add(self, name: str, tiles: Tiles) -> None:
        try:
            if self._writer:
                self._writer.write_tiles(name, tiles)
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
