"""Opening, sharing and closing a device, and compiled functions on it."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.numbers import error, product, random
from support.processes import wait_until

import pumice
from pumice import ops

A, B = random((8, 512), np.int8), random((512, 960), np.int8)


def test_the_environment_names_the_default_device(monkeypatch):
    monkeypatch.setenv("PUMICE_DEVICE", "cpu")
    with pumice.open() as default, pumice.open("emulator") as named:
        assert (default.name, named.name) == ("cpu", "emulator")
    monkeypatch.setenv("PUMICE_DEVICE", "gpu")
    with pytest.raises(pumice.DeviceError, match=r"PUMICE_DEVICE.*emulator:rocket"):
        pumice.open()


@pytest.mark.parametrize("cores", [0, 4, [], [3], [1, 1], -1])
def test_wrong_cores(cores):
    with pytest.raises(ValueError, match="cores"):
        pumice.open("emulator", cores=cores)


def test_matmul_on_the_default_device():
    assert np.array_equal(pumice.matmul(A, B), product(A, B))


def test_three_cores_take_three_submits_from_three_threads(npu):
    npu._context.backend.executor.timeline = events = []
    npu.matmul(A, B)
    assert npu.stats.submits == 3
    assert {event.thread for event in events if event.call.counts.submits} == {0, 1, 2}


def test_only_live_bytes_are_synced():
    with pumice.open("emulator", strict=True) as npu:
        w = npu.pack(B)
        npu.matmul(random((600, 512), np.int8), w)
        npu.matmul(A, w)
        before = npu.stats.bytes_synced
        npu.matmul(A, w)
        assert npu.stats.bytes_synced - before == A.size + 4 * 8 * 960


def test_memory_stays_flat_over_many_shapes(device):
    def calls(sizes):
        for size in sizes:
            device.matmul(A[: 1 + size % 8, :64], B[:64, :size])
        return device.stats.bytes_allocated

    assert calls(range(300, 440)) + 200_000 > calls(range(440, 580))


def test_a_failed_job_is_tried_again_and_the_next_call_works(npu):
    npu.matmul(A, B)
    npu._machine.faults.timeouts = 1
    assert np.array_equal(npu.matmul(~A, B), product(~A, B))
    assert not npu._machine.faults.timeouts
    assert np.array_equal(npu.matmul(A, B), product(A, B))


def test_threads_share_a_device(npu):
    w = npu.pack(B)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda shift: npu.matmul(A >> shift, w), range(8)))
    assert all(np.array_equal(results[shift], product(A >> shift, B)) for shift in range(8))


def test_stats_can_be_read_while_another_thread_allocates():
    interval = sys.getswitchinterval()
    with pumice.open("cpu") as cpu, ThreadPoolExecutor(1) as pool:
        sys.setswitchinterval(1e-5)
        try:
            future = pool.submit(lambda: [cpu.empty(16) for _ in range(1000)])
            while not future.done():
                assert cpu.stats.bytes_allocated <= 64_000
        finally:
            sys.setswitchinterval(interval)
        assert cpu.stats.bytes_allocated == 64 * len(future.result())


def test_a_closed_device_says_so(device):
    w, x = device.pack(B), device.asarray(A)
    device.close()
    device.close()
    for use in (lambda: device.matmul(A, w), lambda: w.update(B), lambda: x @ B):
        with pytest.raises(pumice.DeviceError, match="closed"):
            use()


def test_a_call_submitted_while_the_device_closes(device):
    f, x = device.compile(lambda x: x * 2), np.ones(4, np.float32)
    f(x)
    with ThreadPoolExecutor(1) as pool, device._context:  # which keeps `close` from finishing
        pool.submit(device.close)
        wait_until(lambda: device._context._background._shutdown)
        with pytest.raises(pumice.DeviceError, match="no more calls"):
            f.submit(x)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("submits", [False, True])
def test_a_forked_child_is_told_to_open_its_own(npu, submits):
    call = npu.compile(ops.matmul).submit if submits else npu.matmul
    call(A, B)
    npu.matmul(A, B)
    if not (child := os.fork()):
        try:
            call(A, B)
        except pumice.DeviceError as refusal:
            os._exit(0 if "fork" in str(refusal) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(npu.matmul(A, B), product(A, B))


def test_a_future_runs_beside_the_caller_on_a_copy(npu):
    f, a = npu.compile(ops.matmul, place="npu"), A.copy()
    f(a, B)
    running, go_on = threading.Event(), threading.Event()

    def hold(_task):
        running.set()
        return not go_on.wait(60)

    npu._machine.faults.corrupt = hold
    future = f.submit(a, B)
    assert running.wait(60)
    a[...] = 0
    queued = f.submit(a, B)
    assert not future.done()
    go_on.set()
    assert np.array_equal(future.result(), product(A, B))
    assert not queued.result().any()
    with pytest.raises(ValueError, match="matmul"):
        f.submit(A, A)


def held_back(npu):
    """Keeps the device's thread busy for a moment, with the device itself free."""
    npu._context._background.submit(threading.Event().wait, 0.2)


def test_a_submitted_call_comes_before_later_changes(npu):
    f, a, w = npu.compile(ops.matmul, place="npu"), npu.asarray(A), npu.pack(B)
    f(a, w)
    for change in (lambda: w.update(B * 0), lambda: a.__setitem__(..., 0)):
        w.update(B)
        held_back(npu)
        future = f.submit(a, w)
        change()
        assert np.array_equal(future.result(), product(A, B))


def test_a_call_submitted_while_appending_is_appended(npu):
    cache, q = npu.kv_cache(1, 1, 32), np.ones((2, 1, 32), np.float32)
    f = npu.compile(lambda q: ops.attention(q, q, q, cache=cache[0]))
    with cache.appending(2):
        held_back(npu)
        future = f.submit(q)
    assert np.allclose(future.result(), 1)


def test_a_call_submitted_while_recording_is_recorded(npu, tmp_path):
    f = npu.compile(ops.matmul, place="npu")
    f(A, B)
    with npu.record(tmp_path / "case.npz"):
        held_back(npu)
        future = f.submit(A, B)
    assert future.done() and (tmp_path / "case.npz").exists()


def test_an_op_runs_on_the_device_of_its_cache(device):
    cache, q = device.kv_cache(1, 1, 32), np.ones((2, 1, 32), np.float32)
    with cache.appending(2):
        assert np.allclose(ops.attention(q, q, q, cache=cache[0]), 1)


def test_a_future_s_callback_may_use_the_device(npu):
    f, results = npu.compile(ops.matmul), []
    f(A, B)
    held_back(npu)
    f.submit(A, B).add_done_callback(lambda _: results.append(f(A, B)))
    assert np.array_equal(f.submit(A, B).result(60), results[0])


def test_the_device_s_own_thread_may_close_it(device):
    """As a future's callback does."""
    device._context.submit(device.close).result()
    with pytest.raises(pumice.DeviceError, match="closed"):
        device.matmul(A, B)


def test_minus_zero_is_a_program_of_its_own(device):
    f, x = device.compile(lambda x, factor: x * factor), np.ones(4, np.float32)
    assert [np.signbit(f(x, zero)).all() for zero in (0.0, -0.0)] == [False, True]


def test_an_unused_argument_is_freed_too(device):
    f = device.compile(lambda x, unused: x.T)
    before = device.stats.bytes_allocated
    for make in (device.pack, device.asarray):
        f(A, make(B))
        assert device.stats.bytes_allocated == before


def test_a_result_that_no_memory_holds_is_refused_at_once(npu):
    column = np.broadcast_to(np.float16(1), (1 << 28, 1))
    with pytest.raises(pumice.OutOfMemoryError, match=f"{1 << 58:,} bytes"):
        npu.matmul(column, column.T)


def test_wrong_types_are_type_errors(npu):
    cache = npu.kv_cache(1, 1, 32)
    for wrong in (
        lambda: pumice.open(0),
        lambda: npu.compile(lambda x: x.T)(A.astype(np.complex64)),
        lambda: npu.kv_cache(1, 1, 32.0),
        lambda: cache[:1],
        lambda: cache.truncate(0.0),
        cache.appending(1.5).__enter__,
    ):
        with pytest.raises(TypeError):
            wrong()
    assert cache.length == 0


def layer_of(device, seed):
    weights = [random(shape, seed=seed) / 8 for shape in ((64, 256), (128, 64))]
    gate_up, down = (device.pack(w, quant="f16") for w in weights)
    norm, bias = random((64,), seed=seed), random((256,), seed=seed)

    def layer(x):
        both = ops.rms_norm(x, norm, 1e-6) @ gate_up + bias
        return x + (ops.silu(both[:, :128]) * both[:, 128:]) @ down

    def reference(x):
        both = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * norm @ weights[0] + bias
        return x + both[:, :128] / (1 + np.exp(-both[:, :128])) * both[:, 128:] @ weights[1]

    return device.compile(layer), reference


def test_norm_gate_bias_and_residual_fold_into_two_matmuls(device):
    (layer, reference), x = layer_of(device, 0), random((9, 64))
    assert error(layer(x), reference(x.astype(np.float64))) < 2e-3
    text = layer.explain(x)
    assert "matmul + rms_norm + bias" in text and "matmul + swiglu + add" in text
    assert "of 2 node(s)" in text


@pytest.mark.parametrize("width", [70, 4200])
def test_a_scale_for_each_input_folds_into_a_rounded_matmul(device, width):
    weight = device.pack(random((width, 40)), quant="w8a8")
    x, norm, scales = random((5, width)), random((width,), seed=1), random((width,), seed=2)
    for title, before in {
        "": lambda x: x,
        " + rms_norm": lambda x: ops.rms_norm(x, norm, 1e-6),
        " + swiglu": lambda x: ops.silu(x) * x,
    }.items():
        fused = device.compile(lambda x, before=before: (before(x) * scales) @ weight)
        rows = device.compile(before, place="cpu")(x)
        np.testing.assert_array_equal(fused(x), (rows * scales) @ weight)
        assert error(fused(x), rows @ weight) > 0.5
        assert f"matmul{title} + scale" in fused.explain(x) and "of 1 node" in fused.explain(x)


def test_composed_layers_are_one_call_from_python(device):
    def python_calls(depth):
        layers = [layer_of(device, seed)[0] for seed in range(depth)]

        def model(x):
            for layer in layers:
                x = layer(x)
            return x

        f, x, calls = device.compile(model, place="cpu"), random((1, 64)), []
        assert np.array_equal(f(x), f(x))
        sys.setprofile(lambda *event: calls.append(event))
        f(x)
        sys.setprofile(None)
        return len(calls)

    assert python_calls(1) >= python_calls(6)


def test_a_constant_matrix_is_packed_once(npu):
    f = npu.compile(lambda a: a @ B, place="npu")
    f(A)
    npu._context.backend.executor.timeline = events = []
    assert np.array_equal(f(A), product(A, B))
    assert "tile" not in {event.call.kernel.name for event in events}


def test_several_results_and_views_of_them(device):
    def function(a, b):
        c = a @ b
        return c, c.T, c[2:, ::7], c.reshape(-1), c, a

    c = product(A, B)
    expected = (c, c.T, c[2:, ::7], c.reshape(-1), c, A)
    results = device.compile(function)(A, B)
    assert all(np.array_equal(*pair) for pair in zip(results, expected, strict=True))


def test_decode_belongs_on_the_cpu_only_under_stock_rocket(npu):
    w = npu.pack(random((1024, 1024)), quant="w8a8")
    f = npu.compile(lambda x: x @ w)
    f(random((1, 1024)))
    assert (npu.stats.cpu_macs > 0) == (npu.name == "emulator:rocket")
    assert "1 of 1 node(s) on the NPU" in f.explain(random((256, 1024)))


@pytest.mark.parametrize(
    ("function", "message"),
    [(np.exp, "ufunc"), (np.sort, "no data"), (lambda x: 3, "must return"), (bool, "branch")],
)
def test_what_tracing_cannot_follow(npu, function, message):
    with pytest.raises(TypeError, match=message):
        npu.compile(function)(A)
