"""Every op, held to its own NumPy reference on its own examples."""

import dataclasses
import re

import numpy as np
import pytest
from support.numbers import error, random

import pumice
from pumice import ops
from pumice.compiler.compile import compile_graph
from pumice.graph.interpret import interpret
from pumice.graph.op import OPS, Op
from pumice.graph.rewrite import ordered
from pumice.host.types import FLOATS, named_type
from pumice.runtime.graphs import Graph

# Of the largest result. The NPU holds floats in fp16, and interpolates its tables.
CPU_ERROR, NPU_ERROR = 2e-5, 5e-3


def _operand(description, seed):
    name, shape = re.fullmatch(r"(\w+)(\[.*\])", description).groups()
    dtype, shape = named_type(name), tuple(int(n) for n in re.findall(r"\d+", shape))
    if dtype in FLOATS or name in ("int4", "int8", "int16"):
        return random(shape, dtype, seed)
    rng = np.random.default_rng(seed)
    if name == "bool":
        return rng.random(shape) < 0.5
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def _examples(name):
    for function, *types in OPS[name].examples:
        yield function, [_operand(description, seed) for seed, description in enumerate(types)]


def _interpreted(function, arguments):
    graph = Graph(function, arguments)
    return interpret(graph.outputs, dict(zip(graph.leaves, arguments, strict=True)))


def _agree(results, expected, limit):
    results = results if isinstance(results, tuple) else (results,)
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype in FLOATS:
            finite = np.isfinite(wanted)
            rounding = 2.0**-7 if wanted.dtype.name == "bfloat16" else np.finfo(wanted.dtype).eps
            is_near = error(result[finite], wanted[finite].astype(float)) <= limit + rounding
            if not is_near or not np.array_equal(result[~finite], wanted[~finite]):
                return False
        elif wanted.dtype in (np.int8, np.int16) and wanted.size > 1:
            # Scales become 16-bit multipliers, so a result beside a tie may round the other way.
            # The NPU also interpolates an int16 table, and rounds that down.
            most, usual = (3, 1) if limit == NPU_ERROR and wanted.dtype == np.int16 else (1, 0.1)
            differences = np.abs(result.astype(int) - wanted)
            if differences.max() > most or differences.mean() > usual:
                return False
        elif not np.array_equal(result, wanted):
            return False
    return True


def _has_tasks(op):
    is_layer = op.name in ("conv2d", "conv_transpose2d", "avg_pool2d")
    return op.npu is not Op.npu or op.weigh is not Op.weigh or is_layer


@pytest.mark.parametrize("name", OPS)
def test_an_op_equals_its_reference(device, name):
    used = set()
    for function, arguments in _examples(name):
        used |= {type(node.op) for node in ordered(Graph(function, arguments).outputs)}
        expected = _interpreted(function, arguments)
        has_products = OPS[name].lower is not Op.lower
        results = device.compile(function)(*arguments)
        assert _agree(results, expected, NPU_ERROR if has_products else CPU_ERROR)
        wrong = [~x if x.dtype == bool else np.roll(x, 1) + (x.size == 1) for x in expected]
        assert not _agree(results, wrong, NPU_ERROR)
    assert OPS[name] in used


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if _has_tasks(op)])
def test_an_op_equals_its_reference_on_the_npu(full, name):
    ran = 0
    for function, arguments in _examples(name):
        try:
            results = full.compile(function, place="npu")(*arguments)
        except pumice.PlacementError:
            continue
        assert _agree(results, _interpreted(function, arguments), NPU_ERROR)
        ran += 1
    assert ran and full.stats.tasks


def test_compiling_changes_no_node():
    weight = random((64, 32))
    x = random((3, 5, 64))
    graph = Graph(lambda: ops.silu(ops.rms_norm(x, x[0, 0]) @ weight + 1), [])
    before = [(node, node.op, dict(node.inputs)) for node in ordered(graph.outputs)]
    (expected,) = interpret(graph.outputs, {})
    out = np.empty_like(expected)
    with pumice.open("emulator") as device:
        backend = device._context.site.backend
        compile_graph(backend, graph.outputs, [pumice.compiler.view.View.of(out)], "auto")
    assert before == [(node, node.op, dict(node.inputs)) for node in ordered(graph.outputs)]
    assert np.array_equal(interpret(graph.outputs, {})[0], expected)
    with pytest.raises(dataclasses.FrozenInstanceError):
        graph.outputs[0].shape = ()


@pytest.mark.parametrize("batch", [(6,), (2, 3), (2, 1, 3)])
def test_a_norm_a_bias_and_a_residual_fuse_into_their_matmul(device, batch):
    gain, bias, matrix = random((64,)), random((96,)), random((64, 96))
    weight = device.pack(matrix, quant="f16")

    def layer(x, residual, b=weight):
        return residual + (ops.rms_norm(x, gain) @ b + bias)

    arguments = [random((*batch, 64)), random((*batch, 96))]
    compiled = device.compile(layer)
    titles = [line for line in compiled.explain(*arguments).splitlines() if "->" in line]
    assert len(titles) == 1 and "matmul + rms_norm + bias + add" in titles[0]
    expected = _interpreted(lambda x, residual: layer(x, residual, matrix), arguments)
    assert _agree(compiled(*arguments), expected, NPU_ERROR)
