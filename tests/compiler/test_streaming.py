"""Products at depths where weights may not stream are right, however the planner avoids it."""

import numpy as np
import pytest
from support.numbers import error

import pumice
from pumice.compiler.planner import resident_packing
from pumice.compiler.target import Target
from pumice.graph.formats import format_of
from pumice.host.types import Precision
from pumice.isa.registers import CNA

SHAPES = [(64, 6048, 64), (64, 2016, 64), (130, 960, 1200), (2, 2700, 3000), (70, 600, 2100)]
"""The reported hang twice, then shapes that need padding, a short last slice or narrow tasks."""


@pytest.mark.parametrize("device", ["emulator", "emulator:rocket"])
@pytest.mark.parametrize("precision", [Precision.INT8, Precision.FLOAT16, Precision.INT4])
def test_products_are_exact(device, precision):
    rng = np.random.default_rng(0)
    with pumice.open(device, cores=1) as npu:
        for m, k, n in SHAPES:
            a, b = (rng.integers(-4, 5, shape).astype(np.float32) for shape in ((m, k), (k, n)))
            x, w = a.astype(precision.dtype), b.astype(precision.dtype)
            assert (npu.matmul(x, w) == a @ b).all()
            assert (npu.matmul(npu.asarray(x), npu.pack(w)) == a @ b).all()
        assert not npu._machine.log


@pytest.mark.parametrize("quant", [None, "w8a8"])
def test_a_padded_weight_has_zeros_in_memory_that_was_used_before(quant, tmp_path):
    k, n = 960, 4096
    format = format_of(np.dtype(np.float32), quant)
    assert resident_packing(Target("rknpu"), (k, n), format).shares[0][0].stop > k
    rng = np.random.default_rng(1)
    a, b = rng.standard_normal((5, k), np.float32), rng.standard_normal((k, n), np.float32)
    with pumice.open("emulator") as npu:
        junk = npu.pack(np.full((1024, 2 * n), np.nan, np.float16))
        npu.matmul(np.full((5, 1024), np.nan, np.float16), junk)
        del junk
        packed = npu.pack(b, quant=quant)
        pumice.save_weights(tmp_path / "w.pumice", {"w": packed})
        for weight in (pumice.load_weights(tmp_path / "w.pumice", npu)["w"], packed):
            assert error(npu.matmul(a, weight), a @ b) < (0.02 if quant else 1e-3)


def test_narrowed_fp16_tasks_share_their_input_under_rknpu():
    rng = np.random.default_rng(2)
    a, b = (rng.integers(-4, 5, shape).astype(np.float16) for shape in ((256, 576), (576, 1536)))
    with pumice.open("emulator", strict=True) as npu:
        reused = []
        npu._machine.faults.corrupt = lambda task: reused.append(task[CNA.CBUF_CON0.data_reuse])
        assert (npu.matmul(a, npu.pack(b)) == a.astype(np.float32) @ b).all()
        assert any(reused) and not npu._machine.log
