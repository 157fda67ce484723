"""Writes a trace file."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from pumice.host.draft import replacing
from pumice.host.types import Array
from pumice.isa.trace import FORMAT_VERSION, Checks, Submit, Trace, stored_type
from pumice.isa.trace_reader import load_trace


def save_trace(trace: Trace, path: str | os.PathLike[str]) -> None:
    """Replaces `path` in one step. Raises `TraceError` rather than write what can't load."""
    target = Path(path)
    with replacing(target, check=lambda draft: load_trace(draft, shown_as=target)) as file:
        np.savez(file, **_arrays(trace))


def _arrays(trace: Trace) -> dict[str, Any]:
    memories: dict[str, Array] = {}
    submits = [_submit_meta(submit, memories) for submit in trace.submits]
    nothing = np.zeros(0, np.uint8)
    arrays, kinds = dict(memories), []
    for index, checks in enumerate(trace.checks or [Checks(nothing, nothing, nothing)]):
        suffix, dtype = str(index or ""), checks.expected.dtype
        arrays["check_iova" + suffix] = checks.iova.astype("<u4").ravel()
        arrays["check_submit" + suffix] = checks.submit.astype("<u2").ravel()
        arrays["expected" + suffix] = checks.expected.ravel().view(stored_type(dtype))
        kinds.append({"dtype": dtype.name, "atol": checks.atol, "rtol": checks.rtol})
    meta = trace.about | kinds[0] | {"more_checks": kinds[1:], "format_version": FORMAT_VERSION}
    meta |= {"regions": trace.regions, "submits": submits}
    text = json.dumps(meta, separators=(",", ":"), default=int)
    return arrays | {"meta": np.frombuffer(text.encode(), np.uint8)}


def _submit_meta(submit: Submit, memories: dict[str, Array]) -> dict[str, Any]:
    writes = []
    for iova, data in submit.writes:
        name = f"mem{len(memories)}"
        memories[name] = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        writes.append({"iova": iova, "data": name})
    jobs = [asdict(job) for job in submit.jobs]
    if submit.abi == "rocket":
        for job in jobs:
            job["tasks"] = [{"regcmd": t["regcmd"], "amount": t["amount"]} for t in job["tasks"]]
        return {"abi": submit.abi, "fd": submit.fd, "jobs": jobs, "writes": writes}
    for job in jobs:
        del job["flags"]
    ioctl = ("abi", "flags", "core_mask", "task_start", "task_number", "subcore_task")
    return {name: getattr(submit, name) for name in ioctl} | {"jobs": jobs, "writes": writes}
