"""The lock file through which pumice takes turns with oRKLLM/ork-driver.

That project runs its programs under a script, `tools/util/npu_guard.sh`. The script owns an flock
on the file for as long as its command runs, and starts no command while a process has the NPU's
node open. So pumice shares the flock from before its first job until it closes the node.

pumice never creates the file. The script runs as root and opens it for writing, which Linux refuses
for another user's file in /tmp (`fs.protected_regular`).
"""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PATH = "/tmp/ork-npu.lock"


class OrkLock:
    def __init__(self) -> None:
        self._descriptors: list[int] = []  # two threads may each open one

    def take(self) -> bool:
        """Returns at once whether pumice may use the NPU. Once taken, it is held until `close`."""
        if self._descriptors or not os.access(PATH, os.R_OK):
            return True
        try:
            descriptor = os.open(PATH, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        except OSError:
            return True
        if not _share(descriptor) and not _guards_this_process(os.fstat(descriptor)):
            os.close(descriptor)
            return False
        self._descriptors.append(descriptor)
        return True

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


def _share(descriptor: int) -> bool:
    """Only another's lock is a failure. A sandbox that has no locks doesn't stop the NPU."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _guards_this_process(lock_file: os.stat_result) -> bool:
    """Whether this process or an ancestor owns the lock, as when the script has started pumice."""
    for process in _ancestry():
        for link in process.glob("fd/*"):
            with suppress(OSError):
                details = (process / "fdinfo" / link.name).read_bytes()
                owns = re.search(rb"^lock:.* FLOCK .* WRITE ", details, re.M)
                if owns and os.path.samestat(link.stat(), lock_file):
                    return True
    return False


def _ancestry() -> Iterator[Path]:
    """The folders in /proc of this process, its parent and so on, as far as they can be read."""
    process = Path("/proc/self")
    with suppress(OSError):
        while parent := re.search(rb"^PPid:\s*(\d+)", (process / "status").read_bytes(), re.M):
            yield process
            process = Path("/proc", parent[1].decode())
