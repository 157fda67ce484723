"""Small traces, made without a compiler or a recorder."""

import json

import numpy as np

from pumice.isa import encoding
from pumice.isa.geometry import footprint
from pumice.isa.trace import Checks, Submit, Trace, TraceJob, TraceTask, Write
from support.layouts import packed, random_matrix
from support.raw_tasks import FP16, INT8, laid_out, matmul

COMMANDS, INPUTS, OUTPUTS = 0x20_0000, 0x40_0000, 0x80_0040


def small_trace(abi="rknpu", *, chained=None, change=lambda task: task):
    """One job of an int8 and an fp16 product, both as `change` leaves them."""
    chained = abi == "rknpu" if chained is None else chained
    tasks, writes, checks = [], [], []
    for index, precision in enumerate((INT8, FP16)):
        a, b = random_matrix((8, 64), precision, 1), random_matrix((64, 32), precision, 2)
        at = {"a": INPUTS + 0x2000 * index, "b": INPUTS + 0x2000 * index + 0x400}
        task = matmul(8, 64, 32, precision, **at, c=OUTPUTS + 0x400 * index)
        touched = footprint(task)
        expected = (a.astype(np.float64) @ b.astype(np.float64)).astype(touched.dtype).ravel()
        after = np.zeros(expected.size, np.uint16)
        checks.append(Checks(touched.elements().ravel(), after, expected, 1e-4 * index))
        writes += [Write(at["a"], laid_out(a)), Write(at["b"], packed(b, precision))]
        tasks.append(change(task))
    words, addresses = encoding.encode(tasks, COMMANDS, linked=chained)
    tail = encoding.TAIL_WORDS * (abi == "rknpu")
    amounts = [encoding.length(task) - tail for task in tasks]
    job = TraceJob(1 if abi == "rknpu" else -1, chained, list(map(TraceTask, addresses, amounts)))
    submit = Submit(abi, [job], [*writes, Write(COMMANDS, words.view(np.uint8))])
    if abi == "rknpu":
        submit.flags, submit.core_mask, submit.task_number = 5, 2, 2
        submit.subcore_task = [(0, 2)] * 3
    regions = [(COMMANDS, 0x1000), (INPUTS, 0x4000), (OUTPUTS, 0x800)]
    return Trace(regions, [submit], checks, {"name": "small"})


def rewrite(path, change):
    """Saves a trace file again, after `change(meta, arrays)`."""
    with np.load(path) as file:
        arrays = dict(file)
    meta = json.loads(arrays.pop("meta").tobytes())
    change(meta, arrays)
    np.savez_compressed(path, **{"meta": np.frombuffer(json.dumps(meta).encode(), "u1")} | arrays)
