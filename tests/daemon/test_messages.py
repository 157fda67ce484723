"""Damaged messages and graphs, sent to a daemon under a memory cap.

Each is refused with an error that the daemon expected, or else is a request like any other. Either
way the daemon lives, and its clients get right results.
"""

import copy
import json
import os
import socket
from array import array
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.daemons import Daemon
from support.numbers import product, random

import pumice
from pumice import ops
from pumice.compiler.pages import Entry, Geometry
from pumice.opset.hybrid import DeltaLayer, DeltaShape, sigmoid_gate
from pumice.runtime.device import pool_on
from pumice.runtime.remote.protocol import HEADER, VERSION, Kind, to_json

A, B = random((4, 64), np.int8), random((64, 32), np.int8)

CAP = """
import resource
from support.chains import enable
enable(npu)
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (size, size))
"""
EXAMPLES = int(os.environ.get("PUMICE_TEST_EXAMPLES", 300))
seeded = settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
EDGES = [
    -1,
    0,
    1,
    2,
    3,
    4,
    31,
    32,
    64,
    255,
    257,
    4096,
    65536,
    2**31,
    2**48,
    2**63,
    -(2**63),
    10**30,
]
WORDS = ["int4", "int8", "float16", "float32", "int32", "float64", "...", "npu", "cpu", "w8a8"]
WORDS += [*ops.__all__, "input", "array", "constant", "weight", "reshape", "index", "chain"]
leaves = st.sampled_from([None, True, 0.5, 1e-300, 1e300, float("nan"), {}, *EDGES, *WORDS])
values = st.recursive(leaves, st.lists, max_leaves=4)


@pytest.fixture(scope="module")
def capped():
    with Daemon("--client-memory", "32M", setup=CAP) as daemon, daemon.open() as bystander:
        weight = bystander.pack(B)
        yield daemon
        assert np.array_equal(bystander.matmul(A, weight), product(A, B))


def use_everything(device):
    """Calls that make every kind of request and node. Returns what must stay alive."""
    weight, cache, x = device.pack(B), device.kv_cache(2, 1, 32), device.asarray(random((4, 64)))
    wide, out = device.pack(random((64, 96)), "f16"), device.empty((4, 64), np.int32)
    shape, ones = DeltaShape(2, 1, 2, 8, 8), np.ones(2, np.float32)
    states = pool_on(device, Geometry(1, 1, 1, shape.state_size))
    delta = DeltaLayer(shape, random((2, shape.channels)), ones, ones, states[0], 0)

    def layer(x, angles):
        qkv = (ops.rms_norm(x, np.ones(64, np.float32), 1e-5) @ wide).reshape(4, 3, 1, 32)
        q = ops.rope(qkv[:, 0], angles, angles)
        mixed = ops.attention(q, qkv[:, 1], qkv[:, 2], cache=cache[1], scale=0.2)
        return sigmoid_gate(delta(x), x[:, :16].reshape(4, 2, 8)), ops.softmax(mixed[::-1, 0].T)

    def integers(a):
        y = ops.requantize(a @ weight, 0.001, zero_point=1)
        y = ops.add(ops.gelu(y, in_scale=0.1, out_scale=0.1), ops.mul(y, y, scale=0.1), a_scale=2)
        return ops.row_max(ops.lut(y, np.tanh, in_scale=0.1, out_scale=0.01))

    def floats(q):
        y = ops.scale(ops.exp(ops.l2_norm(q, 1e-6), bound=1), q[0, 0]).astype(np.float16)
        return ops.lut(y, np.sin, domain=(-4, 4)), ops.attention(q, q, q, causal=False)

    functions = device.compile(layer), device.compile(integers, "npu"), device.compile(floats)
    states.grow(1)
    states.copy(0, 0)
    states.point_at([Entry(0, 4, [0])])
    with cache.appending(4):
        functions[0](x, random((4, 16)))
    functions[1](A)
    functions[2](random((3, 2, 32)))
    device.matmul(A, weight, out=out[:, 32:])
    functions[1].explain(A)
    weight.update(B)
    weight._tiles()
    return functions, cache, states, x, out, device.stats


class Tapped:
    """A client, and each message that it sent, with what its mailbox held then."""

    def __init__(self, daemon):
        self.device = daemon.open()
        self.link = link = self.device._context.site._link
        self.mailbox, self.sent = link.mailbox(1 << 20), []
        real = link.connection.exchange

        def exchange(kind, body):
            self.sent.append((kind, body, self.mailbox.data.copy()))
            return real(kind, body)

        link.connection.exchange = exchange
        self.kept = use_everything(self.device)
        del link.connection.exchange
        self.requests = [(json.loads(b), held) for k, b, held in self.sent if k == Kind.REQUEST]
        self.runs = {array("q", b)[0]: (b, held) for k, b, held in self.sent if k == Kind.RUN}

    def send(self, kind, body):
        """Says whether it was accepted."""
        try:
            return self.link.connection.exchange(kind, body)[0] == Kind.DONE
        except (ValueError, TypeError, IndexError, OverflowError, pumice.PumiceError) as error:
            assert str(error) and "the daemon failed" not in str(error) and "gone" not in str(error)
            return False


@pytest.fixture
def tapped(capped):
    client = Tapped(capped)
    yield client
    with suppress(pumice.DeviceError):
        client.device.close()


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def damaged(data, value):
    """A copy with a few of its parts replaced, nudged or removed."""
    value = copy.deepcopy(value)
    for _ in range(data.draw(st.sampled_from([1, 1, 1, 2, 3]))):
        *path, last = data.draw(st.sampled_from([*places(value)][1:] or [("do",)]))
        parent = value
        for key in path:
            parent = parent[key]
        how = data.draw(st.sampled_from(["nudge", "nudge", "replace", "replace", "remove"]))
        if not parent:
            continue
        if how == "remove":
            del parent[last]
        elif how == "nudge" and type(parent[last]) is int:
            number = parent[last]
            near = [number - 1, number + 1, 2 * number, number // 2, -number, number + 64, 0]
            parent[last] = data.draw(st.sampled_from(near))
        else:
            parent[last] = data.draw(values)
    return value


def flipped(data, message):
    """A copy with bits flipped, or cut short."""
    message = bytearray(message)
    for _ in range(data.draw(st.integers(0, 3))):
        message[data.draw(st.integers(0, len(message) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    return bytes(message[: data.draw(st.just(None) | st.integers(1, len(message)))])


def test_damaged_graphs(tapped):
    compiles = [pair for pair in tapped.requests if pair[0]["do"] == "compile"]
    outcomes, memory = [], tapped.mailbox.data

    @seeded
    @given(st.data())
    def check(data):
        request, held = data.draw(st.sampled_from(compiles))
        start, text = request["offset"], held[request["offset"] :][: request["size"]].tobytes()
        by_bytes = data.draw(st.integers(0, 4)) == 4
        text = flipped(data, text) if by_bytes else to_json(damaged(data, json.loads(text)))
        memory[:] = held
        memory[start : start + len(text)] = np.frombuffer(text, np.uint8)
        outcomes.append(tapped.send(Kind.REQUEST, to_json(request | {"size": len(text)})))
        if outcomes[-1]:
            run, memory[:] = tapped.runs[request["handle"]]
            tapped.send(Kind.RUN, run)
        assert np.array_equal(tapped.device.matmul(A, B), product(A, B))

    check()
    assert 0.03 < np.mean(outcomes) < 0.9


def test_damaged_requests_and_runs(capped, tapped):
    outcomes = []

    @seeded
    @given(st.data())
    def check(data):
        kind, body, tapped.mailbox.data[:] = data.draw(st.sampled_from(tapped.sent))
        if data.draw(st.booleans()):
            body = flipped(data, body)
        elif kind == Kind.RUN:
            words = damaged(data, list(array("q", body)))
            body = array("q", [x for x in words if type(x) is int and abs(x) < 2**63]).tobytes()
        else:
            body = to_json(damaged(data, json.loads(body)))
        outcomes.append(tapped.send(kind, body))
        assert np.array_equal(other.matmul(A, weight), product(A, B))

    with capped.open() as other:
        weight = other.pack(B)  # which the two share
        check()
    assert 0.03 < np.mean(outcomes) < 0.9


def test_damaged_greetings_and_headers(capped):
    hello = HEADER.pack(Kind.REQUEST, 0) + to_json({"protocol": VERSION, "do": "device"})
    ping = HEADER.pack(Kind.REQUEST, 7) + to_json({"do": "ping"})

    @settings(seeded, max_examples=EXAMPLES // 3)
    @given(st.data())
    def check(data):
        greeting = hello if data.draw(st.booleans()) else flipped(data, hello)
        request = flipped(data, ping)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as raw:
            raw.settimeout(30)
            raw.connect(str(capped.path))
            raw.send(greeting)
            reply = raw.recv(1 << 16)
            assert reply[0] == Kind.DONE or greeting != hello, reply
            if reply[0] == Kind.DONE:
                raw.send(request)
                reply = raw.recv(1 << 16)
            body = json.loads(reply[HEADER.size :] or "{}")
            assert body == {} or body["error"] in ("ValueError", "TypeError", "DeviceError")

    check()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": 4}, "ends at byte"),
        ({"shape": [5, 64]}, "ends at byte"),
        ({"strides": [-256, 4]}, "starts before"),
        ({"strides": [254, 4]}, "aligned"),
        ({"dtype": "object"}, "element type"),
        ({"handle": 999}, "names no Block"),
    ],
)
def test_an_array_must_lie_inside_its_memory(tapped, change, message):
    request, held = next(pair for pair in tapped.requests if pair[0]["do"] == "compile")
    graph = json.loads(held[request["offset"] :][: request["size"]].tobytes())
    next(node for node in graph["nodes"] if node[0] == "array")[2].update(change)
    text = to_json(graph)
    tapped.mailbox.data[: len(text)] = np.frombuffer(text, np.uint8)
    with pytest.raises((ValueError, TypeError), match=message):
        tapped.link.request(**request | {"offset": 0, "size": len(text)})


@pytest.mark.parametrize(
    ("word", "value", "message"),
    [
        (3, 253, "a page|twice"),
        (3, -1, "position"),
        (8, 2, "a flag"),
        (9, 1, "a page"),
        (12, 5, "4 rows"),
        (15, 0, "another state"),
        (10, 0, "no more"),
    ],
)
def test_a_position_must_lie_inside_its_cache_or_state(tapped, word, value, message):
    words = array("q", next(iter(tapped.runs.values()))[0])
    assert list(words[2:]) == 2 * [1, 0, 4, 1, 0, 1, 0, 0]
    assert tapped.send(Kind.RUN, words.tobytes())
    words[word] = value
    with pytest.raises((ValueError, pumice.PumiceError), match=message):
        tapped.link.connection.exchange(Kind.RUN, words.tobytes())
