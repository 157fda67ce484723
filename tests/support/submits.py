"""The submits that a compiled function makes, as a recording shows them."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from pumice.isa.program import Program
from pumice.isa.trace_reader import load_trace


class Submit(NamedTuple):
    pingpong: bool
    tasks: list


def recorded(npu, function, *arguments):
    """The result of a function under place="npu", and its submits."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.npz")
        with npu.record(path):
            result = npu.compile(function, place="npu")(*arguments)
        trace = load_trace(path)
    program = Program(trace)
    return result, [
        Submit(s.abi == "rknpu" and s.pingpong, [x.task for x in program.advance(s)])
        for s in trace.submits
    ]
