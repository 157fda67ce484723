"""Each x86 build of the int8 and int4 loops, whichever of them this CPU would choose.

Where the CPU lacks VNNI, `support/vnni.c` carries out that one instruction.
"""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.layouts import Atoms, packed, random_matrix, table

from pumice.host import library, threads
from pumice.host.call import Call
from pumice.host.types import Precision

pytestmark = pytest.mark.skipif(library.INSTRUCTION_SET != "avx2", reason="needs an x86 CPU")

INT4, INT8 = Precision.INT4, Precision.INT8
BUILDS = {"avx2": 0, "avx_vnni": 1, "avx512_vnni": 2}
FLAGS = set(Path("/proc/cpuinfo").read_text("utf-8").split())


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    path = tmp_path_factory.mktemp("vnni") / "vnni.so"
    source = Path(__file__).parents[1] / "support/vnni.c"
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", source, "-o", path], check=True)
    return ctypes.CDLL(path)


@pytest.fixture(params=BUILDS)
def build(request, stand_in, monkeypatch):
    monkeypatch.setattr(library.vnni, "value", BUILDS[request.param])
    trapped = ctypes.c_int64.in_dll(stand_in, "trapped")
    trapped.value = 0
    threads.set_count(1)  # the pool's workers block every signal
    stand_in.start()
    yield request.param
    stand_in.stop()
    threads.set_count(None)
    assert trapped.value or request.param in FLAGS or "avx_vnni" in FLAGS or "avx512f" in FLAGS


def is_exact(a, b):
    precision = Precision.of(b.dtype)
    features, out = Atoms.of("cube", a), Atoms("rows", len(a), b.shape[1], Precision.INT32)
    fields = {"rows": len(a), "depth": len(b), "columns": b.shape[1], "precision": precision}
    fields |= {"features": table(features), "weights": packed(b, precision), "out": table(out)}
    Call("gemm", int8_features=a.dtype != b.dtype, **fields).run()
    return np.array_equal(out.read(), a.astype(np.int32) @ b.astype(np.int32))


@pytest.mark.parametrize(("rows", "weights"), [(INT8, INT8), (INT8, INT4), (INT4, INT4)])
def test_sums_are_exact(build, rows, weights):
    for m, k in [
        *((m, 32) for m in (2, 3, 4, 8, 10)),
        (1, 544),
        (9, 1056 if rows == weights == INT8 else 64),
    ]:
        a, b = random_matrix((m, k), rows), random_matrix((k, weights.group), weights, 1)
        a[0, :8], b[:8, 0] = -(2 ** (rows.bits - 1)), -(2 ** (weights.bits - 1))
        assert is_exact(a, b), (m, k)


def test_a_wrong_instruction_would_show(build, stand_in, monkeypatch):
    monkeypatch.setattr(ctypes.c_int64.in_dll(stand_in, "swaps_signs"), "value", 1)
    exact = is_exact(random_matrix((2, 32), INT8), random_matrix((32, 32), INT8, 1))
    assert exact == (not ctypes.c_int64.in_dll(stand_in, "trapped").value)


def test_the_choice_is_that_of_linux_s_flags():
    has_evex = {"avx512_vnni", "avx512vl"} <= FLAGS
    assert library.vnni.value == (1 if "avx_vnni" in FLAGS else 2 * has_evex)
