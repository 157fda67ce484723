"""Several clients on one daemon: what they share, and what they never do."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import workloads
from support.daemons import Daemon
from support.numbers import error, product, random
from support.processes import resident_bytes, wait_until

import pumice
from pumice import ops
from pumice.daemon.turns import Turn, Turns
from pumice.runtime.remote.protocol import HEADER, VERSION, Kind, to_json

A, B, LATER = random((4, 256), np.int8), *(random((256, 512), np.int8, seed) for seed in (1, 2))


def test_equal_weights_are_resident_once(daemon):
    with daemon.open() as one, daemon.open() as other:
        first = one.pack(B)
        before = daemon.status()["device"]["bytes_allocated"]
        second = other.pack(np.asfortranarray(B))
        status = daemon.status()
        assert status["device"]["bytes_allocated"] == before
        assert status["weights"] == {
            "count": 1,
            "shared": 1,
            "bytes": B.size,
            "bytes_saved": B.size,
        }
        almost = B.copy()
        almost[-1, -1] ^= 1
        third = other.pack(almost)
        assert daemon.status()["device"]["bytes_allocated"] == before + third.nbytes
        assert np.array_equal(one.matmul(A, first), product(A, B))
        one.close()
        assert np.array_equal(other.matmul(A, second), product(A, B))


def test_an_update_is_the_updaters_alone(daemon):
    with daemon.open() as one, daemon.open() as other:
        mine, theirs = one.pack(B), other.pack(B)
        f, g = one.compile(lambda a: a @ mine, "npu"), other.compile(lambda a: a @ theirs, "npu")
        assert np.array_equal(f(A), g(A))
        mine.update(LATER)  # moves to a copy
        assert np.array_equal(g(A), product(A, B))
        theirs.update(~B)  # in place, where the first client's program used to read
        assert np.array_equal(f(A), product(A, LATER)) and np.array_equal(g(A), product(A, ~B))
        theirs.update(LATER)
        assert daemon.status()["weights"]["count"] == 1
        assert "on the NPU" in g.explain(A) and np.array_equal(g(A), product(A, LATER))


@pytest.mark.parametrize("quant", [None, "w8a8"])
def test_tiles_cross_the_socket_both_ways(shared, quant):
    a, b = random((3, 70)), random((70, 50))
    with pumice.open("emulator:rocket") as own:
        packed = own.pack(b, quant)
        sent = shared.pack(packed._tiles())
        back = own.pack(sent._tiles())
        assert np.array_equal(a @ back, a @ packed) and error(a @ sent, a @ packed) < 1e-6


def test_nothing_of_one_client_shows_in_anothers_padding_or_new_arrays(daemon):
    def junk(device, value, count):
        """The result's rows past those that are appended, and a new array's bytes."""
        cache, x = device.kv_cache(1, 1, 32), np.full((8, 1, 32), value, np.float32)
        f = device.compile(lambda x: ops.attention(x, x, x, cache=cache[0]) * 1, "cpu")
        g = device.compile(lambda x: ops.attention(x, x, x, cache=cache[0]))
        rows = []
        for function in (f, g):
            with cache.appending(count):
                rows.append(function(x)[1:])
        array = device.empty(8 * 32, np.float32)
        fresh, array[...] = array.numpy(), value
        return np.concatenate([*rows, fresh], axis=None), (f, g)

    with daemon.open() as one, daemon.open() as other:
        seen, _programs = junk(one, 1234.0, 8)
        assert np.isclose(seen, 1234).any()
        assert not np.isclose(junk(other, 1.0, 1)[0], 1234).any()


def test_a_handle_means_nothing_on_another_connection(daemon):
    with daemon.open() as one, daemon.open() as other:
        weight, link = one.pack(B), other._context.site._link
        link.handle()
        fields = {"handle": weight._resident.handle.number, "mailbox": link.mailbox(B.size).number}
        with pytest.raises(ValueError, match="no Weight of this client"):
            link.request("read_weight", **fields)
        with pytest.raises(ValueError, match="another device"):
            other.matmul(A, weight)
        with pytest.raises(ValueError, match="another device"):
            other.matmul(one.asarray(A), B)


WORKER = """
import json, sys, pumice
from support import workloads
with pumice.open() as npu:
    work = workloads.mixed(npu, int(sys.argv[1]))
    digests = {work()}
    print(flush=True)
    while sys.stdin.readline():
        digests |= {work() for _ in range(3)}
    print(json.dumps(list(digests)))
"""
VICTIM = """
import pumice
from support import workloads
call = workloads.long(pumice.open(), layers=40, mib=128)
print(flush=True)
while True:
    call()
"""
VANDAL = """
import os, random, socket, sys
from pumice.runtime.remote.connection import Connection
generator, connection, refused = random.Random(0), Connection("device"), 0
print(flush=True)
while sys.stdin.readline():
    for _ in range(300):
        try:
            junk = generator.randbytes(generator.randrange(40))
            connection.exchange(generator.randrange(4), junk)
        except ValueError:
            refused += 1
print(refused)
"""


def of_process(daemon):
    """Its descriptors, its threads and the files that it shares with clients."""
    folder = Path(f"/proc/{daemon.process.pid}")
    counts = [len(list((folder / part).iterdir())) for part in ("fd", "task")]
    return *counts, (folder / "maps").read_text().count("pumice-client")


def test_eight_clients_of_which_one_is_killed_and_one_sends_junk(daemon):
    with pumice.open("emulator") as own:
        solo = [workloads.mixed(own, seed)() for seed in range(6)]
    assert len(set(solo)) == 6
    with daemon.open() as warming:  # starts the daemon's own threads, and loads its modules
        workloads.mixed(warming, 0)()
    wait_until(lambda: not daemon.status()["clients"])
    before = daemon.status()
    process, memory = of_process(daemon), resident_bytes(daemon.process.pid)

    workers = [daemon.client(WORKER, seed) for seed in range(6)]
    vandal, victim = daemon.client(VANDAL), daemon.client(VICTIM)
    try:
        assert all(client.stdout.readline() for client in (*workers, vandal))
        assert victim.stdout.readline()
        during = daemon.status()
        assert len(during["clients"]) == 8 and during["weights"]["shared"] == 1
        assert resident_bytes(daemon.process.pid) > memory + (100 << 20)
        for client in (*workers, vandal):
            print("go", file=client.stdin, flush=True)

        def victims_time():
            return next(c["seconds"] for c in daemon.status()["clients"] if c["pid"] == victim.pid)

        start = victims_time()
        wait_until(lambda: victims_time() > start)
        victim.kill()
        assert victim.wait() == -signal.SIGKILL
        printed = [json.loads(c.communicate("go\n", 120)[0]) for c in (*workers, vandal)]
    finally:
        for client in (*workers, vandal, victim):
            client.kill()
            client.wait()
    assert printed == [*([digest] for digest in solo), 600]

    wait_until(lambda: not daemon.status()["clients"])
    after = daemon.status()
    assert (after["device"], after["weights"]) == (before["device"], before["weights"])
    # The first count may include the connection that asked for the status.
    wait_until(lambda: (np.array(of_process(daemon)) <= process).all())
    assert resident_bytes(daemon.process.pid) < memory + (10 << 20)


BUSY = """
import json, sys, numpy as np, pumice
from pumice import ops
device, (step, count, shape, place, stage) = pumice.open(), json.loads(sys.argv[1])
weight = device.pack(np.eye(1024, dtype=np.float32), quant="w8a8")

def repeat(x):
    for _ in range(count):
        x = eval(step)
    return x[0]

f, x = device.compile(repeat, place), device.empty(shape)
if stage == "run":
    f.explain(x)
print(flush=True)
f(x)
"""


@pytest.mark.parametrize(
    "work",
    [
        ["x @ weight", 300, [512, 1024], "npu", "run"],
        ["ops.gelu(x)", 1000, [4096, 4096], "cpu", "run"],
        ["x @ x", 4000, [20, 32, 32], "npu", "compile"],
    ],
    ids=["matmuls", "no_macs", "compile"],
)
def test_short_calls_are_served_inside_one_long_request(daemon, shared, work):
    """The long one would take many seconds. It ends when its client does."""
    weight, programs = shared.pack(B), int(work[-1] == "run")
    with daemon.client(BUSY, work) as busy:

        def after_more_work():
            start = daemon.status()["clients"][1]["seconds"]
            wait_until(lambda: daemon.status()["clients"][1]["seconds"] > start + 0.1, 20)
            return daemon.status()["clients"][1]

        try:
            assert busy.stdout.readline()
            before = after_more_work()
            for _ in range(5):
                assert np.array_equal(shared.matmul(A, weight), product(A, B))
            after = after_more_work()
        finally:
            busy.kill()
    assert (after["requests"], after["programs"]) == (before["requests"], programs)


def test_the_client_that_has_used_least_goes_first():
    turns, order = Turns(), []
    holder, waiters = Turn(turns), [Turn(turns) for _ in range(3)]

    def take(turn):
        with turn:
            order.append(waiters.index(turn))

    threads = [threading.Thread(target=take, args=(turn,)) for turn in waiters]
    with holder:
        for turn, thread, used in zip(waiters, threads, (300, 100, 200), strict=True):
            turn.rank = used
            thread.start()
            wait_until(lambda turn=turn: turn in turns.waiting)
    for thread in threads:
        thread.join()
    assert order == [1, 2, 0]
    with (newcomer := Turn(turns)):
        assert newcomer.rank >= 300


def test_clients_that_say_nothing_or_read_nothing_block_nobody(daemon, shared):
    mute, deaf = (socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(2))
    with mute, deaf:
        for each in (mute, deaf):
            each.settimeout(30)
            each.connect(str(daemon.path))
        deaf.send(HEADER.pack(Kind.REQUEST, 0) + to_json({"protocol": VERSION, "do": "device"}))
        with pytest.raises(ConnectionError):  # the daemon hangs up on it
            while True:
                deaf.send(HEADER.pack(Kind.REQUEST, 1) + to_json({"do": "ping"}))
        assert np.array_equal(shared.matmul(A, B), product(A, B))


@pytest.fixture(scope="module")
def small_windows():
    with Daemon(setup="from support import workloads; npu = workloads.with_small_windows()") as up:
        yield up


def test_weights_that_move_to_another_window_stay_right_for_all_their_clients(small_windows):
    matrices = [random((1024, 1024), np.int8, seed) for seed in range(12)]
    small, large = random((4, 1024), np.int8), random((200, 1024), np.int8)
    moves = small_windows.log.count("moved")
    with small_windows.open() as one, small_windows.open() as other:
        mine, theirs = ([device.pack(b) for b in matrices] for device in (one, other))
        for a, weights in ((small, mine), (large, theirs), (small, mine)):
            for weight, b in zip(weights, matrices, strict=True):
                assert np.array_equal(a @ weight, product(a, b))
    assert small_windows.log.count("moved") > moves


@pytest.mark.parametrize("stage", ["run", "compile"])
def test_no_weight_moves_under_a_request_that_has_given_way(small_windows, stage):
    eye, x = np.eye(1024, dtype=np.int8), random((64, 1024), np.int8)
    with small_windows.open() as one, small_windows.open() as other:
        held = [other.pack(random((1024, 1024), np.int8, seed)) for seed in range(3)]
        b = one.pack(eye) if stage == "run" else eye  # a constant is packed as it is compiled

        def layers(x):
            for _ in range(200 if stage == "run" else 1):
                x = ops.requantize(x @ b, 1)
            for _ in range(0 if stage == "run" else 1000):
                x = x * 1
            return x

        f = one.compile(layers, "cpu")
        if stage == "run":
            f.explain(x)

        def spent():
            return small_windows.status()["clients"][0]["seconds"]

        with ThreadPoolExecutor(1) as pool:
            start, future = spent(), pool.submit(f, x)
            wait_until(lambda: future.done() or spent() > start + 0.02)
            wait_until(lambda: small_windows.status()["device"]["bytes_allocated"] >= 4 << 20)
            moves = small_windows.log.count("moved")
            with other.kv_cache(8, 4, 64).appending(512):  # needs the room of their weights
                assert small_windows.log.count("moved") > moves
            assert np.array_equal(future.result(), x)
        del held


def test_programs_of_other_clients_make_way_in_a_full_window(small_windows):
    with small_windows.open() as one, small_windows.open() as other:
        a, b = random((256, 1024), np.int8), random((1024, 1024), np.int8)
        one.matmul(a, b)
        with other.kv_cache(8, 4, 64).appending(768):
            assert not small_windows.status()["clients"][0]["programs"]
        other.close()
        assert np.array_equal(one.matmul(a, b), product(a, b))


def test_a_client_is_admitted_while_another_holds_the_device():
    setup = "import time; npu._context.backend.guard = lambda attempt: time.sleep(600)"
    with Daemon(setup=setup) as daemon, daemon.open() as one, ThreadPoolExecutor(1) as pool:
        future = pool.submit(one.matmul, A, B)
        try:
            wait_until(lambda: daemon.status()["clients"][0]["programs"])
            wait_until(lambda: daemon.status()["clients"][0]["requests"] >= 3)
            other = daemon.open()
        finally:
            daemon.process.kill()
            daemon.process.wait()
        other.close()
        assert "has gone" in str(future.exception())


SLOW_COUNT = """
import sys, time
from pumice.daemon.server import Server

def clients(server, listed=Server._clients):
    found = listed(server)
    if found and server._admission.locked():
        print("counting", file=sys.stderr, flush=True)
        while any(session in server._sessions for session, _ in found):
            time.sleep(0.005)
    return found

Server._clients = clients
"""


def test_a_client_is_admitted_just_as_another_leaves():
    with Daemon(setup=SLOW_COUNT) as daemon, ThreadPoolExecutor(1) as pool:
        with daemon.open():
            coming = pool.submit(daemon.open)
            wait_until(lambda: "counting" in daemon.log)
        with coming.result() as device:
            assert np.array_equal(device.matmul(A, B), product(A, B))
