"""Device arrays, which tasks read and write where they lie."""

from dataclasses import replace

import numpy as np
import pytest
from support.numbers import INT4, error, product, random

import pumice
from pumice import ops


def remarks(npu, *operands):
    return npu.compile(ops.matmul, place="npu").explain(*operands)


@pytest.mark.parametrize("dtype", [np.int8, np.float16])
def test_permuted_queries_are_read_in_place(npu, dtype):
    if npu.name == "emulator:rocket":
        backend = npu._context.backend
        rows = frozenset({"matmul.int8.rows", "matmul.float16.rows"})
        backend.target = replace(backend.target, passed=rows)
    q, keys = random((40, 3, 64), dtype), random((3, 64, 50), dtype)
    view = npu.asarray(q).transpose(1, 0, 2)
    assert "read in place" in remarks(npu, view, keys)
    assert error(npu.matmul(view, keys), product(q.transpose(1, 0, 2), keys)) < 1e-5


def test_rocket_stages_device_arrays_by_default():
    with pumice.open("emulator:rocket") as npu:
        x = npu.asarray(random((8, 64), np.float16))
        assert "in place" not in remarks(npu, x, x.T)


@pytest.mark.parametrize("dtype", [INT4, np.int8, np.float16, np.float32])
@pytest.mark.parametrize(
    "key", [np.s_[:, :64], np.s_[3:200:2, 32:96], np.s_[7], np.s_[::-1, :64], np.s_[:, 1:65]]
)
def test_any_view_gives_the_right_product(device, dtype, key):
    cache = random((300, 128), dtype)
    b = random((cache[key].shape[-1], 48), dtype)
    assert error(device.matmul(device.asarray(cache)[key], b), product(cache[key], b)) < 1e-3


def test_the_operator_runs_on_the_operands_device(npu):
    a, b = random((8, 64), np.int8), random((64, 32), np.int8)
    x, w = npu.asarray(a), npu.pack(b)
    assert all(np.array_equal(c, product(a, b)) for c in (x @ b, x @ w, a @ w))
    assert npu.stats.npu_macs == 3 * 8 * 64 * 32


def test_junk_beside_a_view_is_never_read(npu):
    a = np.full((8, 64), np.nan, np.float16)
    a[:, :40] = 1
    assert (npu.matmul(npu.asarray(a)[:, :40], np.ones((40, 16), np.float16)) == 40).all()


def test_later_writes_are_seen(npu):
    a, b = random((8, 64), np.int8), random((64, 32), np.int8)
    x = npu.asarray(a)
    npu.matmul(x, b)
    x[2:4] = a[2:4] = 7
    np.asarray(x)[5] = a[5] = -3
    assert np.array_equal(npu.matmul(x, b), product(a, b))


@pytest.mark.parametrize(("dtype", "result"), [(np.int8, np.int32), (np.float16, np.float32)])
@pytest.mark.parametrize("shape", [(300, 64, 64), (5, 5000, 64), (5, 64, 33)])
def test_out(device, dtype, result, shape):
    m, k, n = shape
    a, b = random((m, k), dtype), random((k, n), dtype)
    for out in (device.empty((m, n), result), np.empty((n, m), result).T):
        out[...] = 1
        assert device.matmul(device.asarray(a), b, out=out) is out
        assert error(out, product(a, b)) < 1e-5


def test_the_npu_writes_out_itself():
    with pumice.open("emulator", strict=True) as npu:
        a, w = npu.asarray(random((300, 64), np.int8)), npu.pack(random((64, 64), np.int8))
        out = npu.empty((300, 64), np.int32)
        npu._context.backend.executor.timeline = events = []
        npu.matmul(a, w, out=out)
        assert events and all(any(event.call.counts) for event in events)  # syncs and submits
        assert npu.stats.cpu_macs == 0


def test_out_leaves_its_neighbours_alone(device):
    a, b = random((6, 32), np.int8), random((32, 32), np.int8)
    whole = device.asarray(np.full((10, 70), 9, np.int32))
    device.matmul(a, b, out=whole[2:8, 3:35])
    expected = np.full((10, 70), 9.0)
    expected[2:8, 3:35] = product(a, b)
    assert np.array_equal(whole, expected)


def test_out_may_be_an_input(device):
    a = random((600, 600))
    expected = product(a, a)
    for x in (device.asarray(a), a):
        assert error(device.matmul(x, x, out=x), expected) < 1e-3


def test_wrong_outs(npu):
    a = random((4, 4))
    with pytest.raises(ValueError, match="shape"):
        npu.matmul(a, a, out=np.empty((4, 5), np.float32))
    with pytest.raises(TypeError, match="float32"):
        npu.matmul(a, a, out=np.empty((4, 4)))
    with pytest.raises(ValueError, match="read-only"):
        npu.matmul(a, a, out=np.broadcast_to(np.float32(0), (4, 4)))


def test_the_last_view_frees_the_memory(device):
    before = device.stats.bytes_allocated
    view = device.empty((1024, 1024), np.int8)[:4, :32]
    assert device.stats.bytes_allocated >= before + 2**20
    device.matmul(view, view.T)
    del view
    assert device.stats.bytes_allocated < before + 2**19
