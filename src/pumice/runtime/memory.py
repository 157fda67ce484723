"""How much more memory this process may take, on the machine and in its container."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from pumice.driver.board import read_text
from pumice.driver.port import System

# For each version of cgroups: its line in /proc/self/cgroup, its mount, the files of the limit
# and the use, and the start of the keys in memory.stat that count the groups below too.
_CGROUPS = (
    (r"^0::(/.*)", "/sys/fs/cgroup", "memory.max", "memory.current", ""),
    (
        r"^\d+:[^:]*\bmemory\b[^:]*:(/.*)",
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_",
    ),
)


def meminfo(system: System) -> dict[str, int]:
    """The machine's figures in bytes, or none if they are hidden."""
    lines = re.findall(r"^(\w+):\s+(\d+) kB", read_text(system, "/proc/meminfo") or "", re.M)
    return {name: int(kilobytes) << 10 for name, kilobytes in lines}


def available_memory(system: System, swappable: bool = False) -> tuple[int, str] | None:
    """The bytes and whose limit they are, unless the system hides it. The NPU's are pinned."""
    sizes = meminfo(system)
    swap = sizes.get("SwapFree", 0) if swappable else 0
    rooms = [(room + swap, "container") for room in _cgroup_rooms(system)]
    if "MemAvailable" in sizes:
        rooms.append((sizes["MemAvailable"] + swap, "machine"))
    return min(rooms, default=None)


def _cgroup_rooms(system: System) -> Iterator[int]:
    """What each group above this process has left. Cached files give way, so they are room."""
    membership = read_text(system, "/proc/self/cgroup") or ""
    for line, mount, limit_file, use_file, prefix in _CGROUPS:
        if not (found := re.search(line, membership, re.M)):
            continue
        own = PurePosixPath(found[1])
        for group in (own, *own.parents):
            limit, use, counts = (
                read_text(system, f"{mount}{group / name}") or ""
                for name in (limit_file, use_file, "memory.stat")
            )
            if limit.isdecimal() and use.isdecimal():
                cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", counts, re.M)
                yield max(0, int(limit) - int(use) + sum(map(int, cached)))
