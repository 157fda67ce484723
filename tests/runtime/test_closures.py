"""A compiled function follows what it closes over, whatever happens to its programs."""

import types
from functools import partial

import numpy as np
import pytest

import pumice
from pumice import ops
from pumice.runtime import context, graphs

X = np.ones((2, 32), np.float32)
GAIN = 2


class Layer:
    shared = 1.0

    def __init__(self):
        self.bias, self.log = np.ones(32, np.float32), []
        self.inner = types.SimpleNamespace(gains=[1.0, {"last": 1.0}])

    @property
    def gain(self):
        return self.inner.gains[1]["last"] * self.shared

    def __call__(self, x):
        return self.forward(x)

    def forward(self, x):
        return x * self.gain + self.bias


class Slots:
    __slots__ = ("gain",)


def times_the_global(x):
    return x * GAIN


def test_a_function_follows_what_it_closes_over(device):
    bias, matrix = np.ones(32, np.float32), np.ones((32, 32), np.float32)
    state = {"gain": 1.0}

    def function(x):
        curve = ops.lut(x, lambda v: v * state["gain"], domain=(0, 4))
        return x @ matrix + 3 * bias + curve

    f = device.compile(function)
    assert np.allclose(f(X), 36)
    bias[...] = 5
    assert np.allclose(f(X[:1]), 48) and np.allclose(f(X), 48)
    before = f.submit(X)
    matrix = 2 * matrix
    after = f.submit(X)
    state["gain"] = 3.0
    assert np.allclose(before.result(), 48) and np.allclose(after.result(), 80)
    assert np.allclose(f(X, out=np.empty_like(X)), 82)


def test_each_way_to_reach_a_value_is_followed(monkeypatch):
    layer, slots, large = Layer(), Slots(), np.ones((200, 64), np.float32)
    slots.gain = 1
    with pumice.open("cpu") as cpu:
        inner, weights = cpu.compile(times_the_global), [cpu.pack(np.eye(32, dtype=np.float32))]
        ways = [
            (layer, lambda: layer.bias.fill(3)),
            (layer.forward, lambda: layer.inner.gains[1].update(last=2.0)),
            (lambda x: layer(x), lambda: monkeypatch.setattr(Layer, "shared", 3.0)),
            (partial(Layer.forward, layer), lambda: setattr(layer, "bias", layer.bias + 1)),
            (lambda x: inner(x) + 1, lambda: monkeypatch.setitem(globals(), "GAIN", 7)),
            (lambda x: x * slots.gain, lambda: setattr(slots, "gain", 4)),
            (lambda x, b=large.T[::2]: x @ b, lambda: large.put(64 * 199, 9)),
            (lambda x: x @ weights[-1], lambda: weights.append(cpu.pack(large[:32, :32]))),
        ]
        for function, change in ways:
            f = cpu.compile(function)
            before = f(X)
            change()
            assert np.array_equal(f(X), function(X)) and not np.array_equal(f(X), before)


def test_a_change_to_a_pytorch_layer_is_followed():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(32, 32))
    with pumice.open("cpu") as cpu:
        f = cpu.compile(lambda x: x + model[0].bias.detach().numpy())
        f(X)
        model[0].bias.data.fill_(1)
        assert (f(X) == 2).all()


def test_nothing_else_makes_it_trace_again():
    layer, traces = Layer(), []
    with pumice.open("cpu") as cpu:
        held, weight = cpu.asarray(X), cpu.pack(np.eye(32, dtype=np.float32))
        f = cpu.compile(lambda x: traces.append(x.shape) or layer(x) @ weight + held * np.nan)
        for x in (X, X[:1], X, X[:1]):
            f(x)
            layer.log.append(x)
            layer.bias = layer.bias.copy()
            held[...] = 3
            weight.update(np.ones((32, 32), np.float32))
    assert len(traces) == 2


def test_the_answer_outlives_the_program(device, monkeypatch):
    monkeypatch.setattr(context, "_PROGRAMS", 1)
    monkeypatch.setattr(context, "_PROGRAMS_PER_HANDLE", 0)
    rng = np.random.default_rng(0)
    f = device.compile(lambda x: x + rng.random())
    first = f(X)
    assert (f(X[:1]) != first[:1]).all()  # new shapes are traced, and evict the program
    results = [f(np.asfortranarray(X)), f(device.asarray(X)), f.submit(X).result(), f(X)]
    assert (np.array(results) == first).all()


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
def test_past_the_limits_a_trace_that_differs_raises(monkeypatch, limit, value):
    for name in ("_PROGRAMS", "_PROGRAMS_PER_HANDLE"):
        monkeypatch.setattr(context, name, 0)
    monkeypatch.setattr(graphs, limit, value)
    with pumice.open("cpu") as cpu:
        gains = iter([2, 2, 2, 2, 3])
        f = cpu.compile(lambda x: x * np.full(x.shape, next(gains), np.float32))
        assert all((f(x) == 2).all() for x in (X, X[0], X, X[0]))
        with pytest.raises(pumice.PumiceError, match="closes over"):
            f(X)


def test_a_tensor_of_another_trace_is_refused(device):
    leaked = []
    device.compile(lambda x: leaked.append(x * 2) or x)(X)
    with pytest.raises(TypeError, match="another trace"):
        device.compile(lambda y: y + leaked[0])(3 * X)
