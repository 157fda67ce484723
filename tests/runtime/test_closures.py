"""A call of a compiled function has one answer, whatever happens to its programs."""

import numpy as np
import pytest

import pumice
from pumice import ops
from pumice.runtime import context, graphs

X = np.ones((2, 32), np.float32)


def changing(device):
    """A function that gives 36, and a way to change each thing that it closes over."""
    bias, matrix = np.ones(32, np.float32), np.ones((32, 32), np.float32)
    state = {"gain": 1.0}

    def function(x):
        curve = ops.lut(x, lambda v: v * state["gain"], domain=(0, 4))
        return x @ matrix + bias + 2 * bias * state["gain"] + curve

    def change():
        bias[...], matrix[...], state["gain"] = 5, 2, 3.0

    return device.compile(function), change


def test_the_answer_outlives_the_program(device, monkeypatch):
    monkeypatch.setattr(context, "_PROGRAMS", 1)
    monkeypatch.setattr(context, "_PROGRAMS_PER_HANDLE", 0)
    f, change = changing(device)
    assert np.allclose(f(X), 36)
    change()
    assert np.allclose(f(X[:1]), 64 + 5 + 30 + 3)  # new shapes are traced, and evict the program
    assert np.allclose(f(X), 36)


def test_the_answer_does_not_depend_on_where_the_arguments_lie(device):
    f, change = changing(device)
    f(X)
    change()
    results = [f(np.asfortranarray(X)), f(device.asarray(X)), f(X, out=np.empty_like(X))]
    assert np.allclose([*results, f.submit(X).result()], 36)


def test_another_weight_of_the_same_kind_shares_the_graph(device):
    bias = np.ones(32, np.float32)
    f = device.compile(lambda x, w: x @ w + bias)
    assert (f(X, device.pack(np.ones((32, 32), np.float32))) == 33).all()
    bias[...] = 5
    assert (f(X, device.pack(np.full((32, 32), 2, np.float32))) == 65).all()


def test_a_device_array_is_read_at_each_call_whatever_stands_beside_it(device):
    held, ones = device.asarray(X), np.ones(32, np.float32)
    f = device.compile(lambda x: x + (ones + held) + 2 * held + held[0, 0])
    assert (f(X) == 6).all()
    held[...] = 2
    assert (f(X) == 10).all()


def test_a_dropped_weight_is_freed_although_a_graph_used_it(device):
    before, held = device.stats.bytes_allocated, [device.pack(np.ones((32, 512), np.float32))]
    f = device.compile(lambda x: x @ held[0])
    f(X)
    held.clear()
    assert device.stats.bytes_allocated == before


@pytest.mark.parametrize(("limit", "value"), [("_GRAPHS", 1), ("_CONSTANT_BYTES", 0)])
def test_past_the_limits_a_changed_closure_raises(monkeypatch, limit, value):
    for name in ("_PROGRAMS", "_PROGRAMS_PER_HANDLE"):
        monkeypatch.setattr(context, name, 0)
    monkeypatch.setattr(graphs, limit, value)
    with pumice.open("cpu") as cpu:
        gain = [2]
        f = cpu.compile(lambda x: x * np.full(x.shape, gain[0], np.float32))
        assert all((f(x) == 2).all() for x in (X, X[0], X, X[0]))
        gain[0] = 3
        with pytest.raises(pumice.PumiceError, match="closes over"):
            f(X)


def test_a_tensor_of_another_trace_is_refused(device):
    leaked = []
    device.compile(lambda x: leaked.append(x * 2) or x)(X)
    with pytest.raises(TypeError, match="another trace"):
        device.compile(lambda y: y + leaked[0])(3 * X)
