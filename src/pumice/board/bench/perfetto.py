"""A timeline in the JSON trace event format, which ui.perfetto.dev opens."""

from collections.abc import Mapping, Sequence
from typing import Any

from pumice.host.executor import CALLER, Event


def _name(event: Event) -> str:
    counts = event.call.counts
    if counts.submits:
        return "submit"
    return "cache sync" if counts.bytes_synced else str(event.call.kernel.name)


def _slice(event: Event, origin: int) -> dict[str, Any]:
    return {
        "ph": "X",
        "name": _name(event),
        "tid": event.thread + 1,
        "ts": (event.start - origin) / 1000,
        "dur": (event.end - event.start) / 1000,
        "args": {name: count for name, count in event.call.counts._asdict().items() if count},
    }


def trace(runs: Mapping[str, Sequence[Event]], device: str) -> dict[str, Any]:
    """Each run is a process with a track for each thread, and starts where the last one ends."""
    entries: list[dict[str, Any]] = []
    elapsed = 0
    for process, (title, events) in enumerate(runs.items(), 1):
        origin = min((event.start for event in events), default=0) - elapsed
        elapsed = max((event.end - origin for event in events), default=elapsed)
        own = [{"ph": "M", "name": "process_name", "args": {"name": f"{title}, on {device}"}}]
        for thread in sorted({event.thread for event in events}):
            track = {"name": "CPU" if thread == CALLER else f"NPU core {thread}"}
            named: dict[str, Any] = {"ph": "M", "name": "thread_name", "tid": thread + 1}
            own.append(named | {"args": track})
        own += [_slice(event, origin) for event in events]
        entries += [entry | {"pid": process} for entry in own]
    return {"traceEvents": entries, "otherData": {"format": 1, "measured_on": device}}
