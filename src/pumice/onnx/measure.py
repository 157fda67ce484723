"""What `pumice plan`, `bench` and `verify` find out about an ONNX model."""

import re
import statistics
import time
import zipfile
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from pumice.compiler.compile import planned
from pumice.compiler.place import AUTO_FP16
from pumice.compiler.pricing import planned_weight
from pumice.compiler.target import Target
from pumice.graph.formats import format_of
from pumice.graph.interpret import interpret
from pumice.graph.op import Work
from pumice.graph.rewrite import ordered
from pumice.host.types import FLOATS, Array
from pumice.onnx.feeds import Function, Input
from pumice.onnx.read import Model
from pumice.onnx.session import InferenceSession
from pumice.runtime.graphs import Graph

Feeds = Mapping[str, Array]

_RUNS, _SECONDS = (3, 50), 3.0  # the fewest and the most runs that are timed, and for how long


def _stored(path: str) -> dict[str, Array]:
    with open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is not from numpy.savez")
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (zipfile.BadZipFile, EOFError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def sample_feeds(model: Model, words: Sequence[str]) -> Feeds:
    """The arrays of an .npz file, or else seeded floats from 0 to 1, and integers that are 1.

    `words` may give a shape for each input that has free dimensions, or one for all of them.
    """
    inputs = [Input(value) for value in model.inputs]
    if len(words) == 1 and words[0].endswith(".npz"):
        feeds = _stored(words[0])
        try:
            return feeds | {x.name: x.checked(feeds[x.name]) for x in inputs if x.name in feeds}
        except TypeError as error:
            raise ValueError(f"{words[0]}: {error}") from None
    if not all(re.fullmatch(r"[0-9]{1,9}([x,][0-9]{1,9})*", word) for word in words):
        raise ValueError(
            f"after the model come shapes such as 1x3x224x224, or an .npz, not {words}"
        )
    shapes = [[int(size) for size in re.split("[x,]", word)] for word in words]
    free = [x for x in inputs if not x.is_fixed]
    if not shapes and all(x.described.shape and not _has_free_tail(x) for x in free):
        shapes = [[1, *x.described.shape[1:]] for x in free]  # type: ignore[list-item]
    if len(shapes) != len(free) and not (free and len(shapes) == 1):
        listed = ", ".join(f"{x.name} {x.described.shape}" for x in free) or "none"
        raise ValueError(
            f"after the model, give a shape such as 1x128 for each input that has free dimensions "
            f"({listed}), or an .npz file of inputs"
        )
    chosen, rng = dict(zip(free, shapes * len(free), strict=False)), np.random.default_rng(0)
    made = {x.name: x.blank(chosen.get(x)) for x in inputs}
    for array in made.values():
        array[...] = rng.random(array.shape, np.float32) if array.dtype in FLOATS else 1
    return made


def _has_free_tail(x: Input) -> bool:
    return not all(isinstance(size, int) for size in x.described.shape[1:])


def predict(model: Model, feeds: Feeds, target: Target) -> dict[str, Any]:
    """The compiler's passes place each node, and the timing model prices it. Nothing overlaps."""

    def pack(matrix: Array) -> Any:
        weight = planned_weight(target, matrix.shape, format_of(matrix.dtype), matrix.dtype)
        return SimpleNamespace(_as_tensor=lambda: weight)

    function = Function(model, pack)
    graph = function.feed(lambda *arguments: Graph(function, arguments), feeds)
    outputs, target = planned(graph.with_leaves(graph.outputs, {}), target, AUTO_FP16)
    work, macs, on_cpu = Work(), [0, 0], dict[str, float]()
    for node in ordered(outputs):
        if node.is_computed:
            work = work.plus(own := node.op.work(node, target, range(0)))
            macs[node.on_npu] += node.op.counts(node).get("MACs", 0)
            if not node.on_npu:
                on_cpu[node.op.name] = on_cpu.get(node.op.name, 0) + own.cpu_us
    times = {"device_us": work.npu_us, "host_us": work.cpu_us, "cpu_ops_us": on_cpu}
    counts = {"tasks": work.tasks, "submits": work.submits}
    return times | counts | {"npu_macs": macs[1], "cpu_macs": macs[0]}


def counted(session: InferenceSession, feeds: Feeds) -> tuple[list[Array], dict[str, int]]:
    """The results of a run, and what it adds to the device's statistics."""
    session.explain(feeds)  # packing weights syncs memory too
    before, results, after = session.device.stats, session.run(None, feeds), session.device.stats
    names = ("tasks", "submits", "bytes_synced", "npu_macs", "cpu_macs")
    return results, {name: getattr(after, name) - getattr(before, name) for name in names}


def timed(session: InferenceSession, feeds: Feeds) -> float:
    """The median of some runs after the first, in microseconds."""
    session.run(None, feeds)
    times: list[float] = []
    while len(times) < _RUNS[0] or (len(times) < _RUNS[1] and sum(times) < _SECONDS):
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def reference(model: Model, feeds: Feeds) -> list[Array]:
    """The outputs in float32, from the NumPy interpreter."""
    function = Function(model)

    def run(*arguments: Any) -> list[Array]:
        graph = Graph(function, arguments)
        pairs = zip(graph.leaves, arguments, strict=True)
        return interpret(graph.outputs, {leaf: x for leaf, x in pairs if leaf is not None})

    return function.feed(run, feeds)


def agreement(found: Array, wanted: Array) -> dict[str, float | None]:
    """`error` is the largest, as a share of the largest value. An undefined figure is None."""
    same = (
        float(np.mean((found == wanted) | ((found != found) & (wanted != wanted))))
        if found.size
        else 1.0
    )
    with np.errstate(all="ignore"):
        a, b = (x.astype(np.float64).ravel()[np.isfinite(wanted).ravel()] for x in (found, wanted))
        error = np.abs(a - b).max(initial=0) / np.abs(b).max(initial=np.finfo(float).tiny)
        a, b = (x - x.sum() / x.size for x in (a, b))
        correlation = a @ b / np.sqrt((a @ a) * (b @ b))
    figures = {"correlation": correlation, "error": error, "identical": same}
    return {name: float(value) if np.isfinite(value) else None for name, value in figures.items()}
