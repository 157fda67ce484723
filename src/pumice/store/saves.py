"""Notices a folder in which a save has replaced only some of an older model's shards.

transformers' `save_pretrained` writes over config.json and any generation_config.json, then
replaces the shards in the order of their names, and writes the index last. It leaves the old index
and the old shards until their turn. So a save that is stopped leaves files that are all sound, and
only their times show the mixture.
"""

import ctypes
import os
import struct
import time
from collections.abc import Collection
from pathlib import Path

from pumice.errors import ModelError

_PAUSE_SECONDS = 10.0
_AT_FDCWD, _STATX_BTIME, _STATX_BYTES, _BTIME_OFFSET = -100, 0x800, 256, 80


def await_save(index: Path, shards: Collection[Path]) -> None:
    """Waits while a program seems to be between two shards. Raises if a save has stopped there.

    Downloads and copies also leave some shards older than the index and some newer. So that alone
    is only waited for, and only while the newest shard is fresh.
    """
    while all(path.exists() for path in (index, *shards)) and shards:
        indexed, *written = (path.stat().st_mtime for path in (index, *sorted(shards)))
        if not min(written) <= indexed < max(written):
            return
        if not 0 <= time.time() - max(written) < _PAUSE_SECONDS:
            if _is_left_by_a_save(index.with_name("config.json"), indexed, written):
                raise ModelError(
                    f"A save into {index.parent} has replaced only the first of its shards, so it "
                    f"holds parts of two models. Let the save finish, or save again. If you know "
                    f"that the shards belong together, run `touch {index}`."
                )
            return
        time.sleep(0.05)


def _is_left_by_a_save(config: Path, indexed: float, written: list[float]) -> bool:
    """Whether the config was written over after the index, and then just the first shards were."""
    if config.exists() and config.stat().st_mtime > max(written):  # it has been edited since
        config = config.with_name("generation_config.json")
    if not config.exists() or (begun := config.stat().st_mtime) <= indexed:
        return False
    count = sum(each >= begun for each in written)
    if not count or max(written[count:]) > indexed or min(written[:count]) < begun:
        return False
    # A copy into a new folder may take the files in just that order, but it creates the config.
    return not max(indexed, begun - 1) <= _created(config) <= begun


def _created(path: Path) -> float:
    """Or 0 if the file system doesn't say. Python's `stat` doesn't give this time on Linux."""
    status = ctypes.create_string_buffer(_STATX_BYTES)
    ctypes.CDLL(None).statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, status)
    seconds, nanoseconds = struct.unpack_from("qI", status, _BTIME_OFFSET)
    return float(seconds + nanoseconds * 1e-9)
