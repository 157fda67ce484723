"""Several clients on one daemon: what they share, and what they never do."""

import json
import os
import signal
import socket
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support import workloads
from support.daemons import Daemon, wait_until
from support.numbers import error, product, random

import pumice
from pumice import ops
from pumice.daemon.turns import Turn, Turns
from pumice.runtime.remote.protocol import HEADER, Kind, to_json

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
        with cache.appending(count):
            rows = f(x)[1:], g(x)[1:]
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


def resident_bytes(daemon):
    pages = Path(f"/proc/{daemon.process.pid}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGE_SIZE")


def test_eight_clients_of_which_one_is_killed_and_one_sends_junk(daemon):
    with pumice.open("emulator") as own:
        solo = [workloads.mixed(own, seed)() for seed in range(6)]
    assert len(set(solo)) == 6
    with daemon.open() as warming:  # starts the daemon's own threads, and loads its modules
        workloads.mixed(warming, 0)()
    wait_until(lambda: not daemon.status()["clients"])
    time.sleep(0.2)
    before, process, memory = daemon.status(), of_process(daemon), resident_bytes(daemon)

    workers = [daemon.client(WORKER, seed) for seed in range(6)]
    vandal, victim = daemon.client(VANDAL), daemon.client(VICTIM)
    try:
        assert all(client.stdout.readline() for client in (*workers, vandal))
        assert victim.stdout.readline()
        during = daemon.status()
        assert len(during["clients"]) == 8 and during["weights"]["shared"] == 1
        assert resident_bytes(daemon) > memory + (100 << 20)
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
    wait_until(lambda: of_process(daemon) == process)
    assert resident_bytes(daemon) < memory + (30 << 20)


BUSY = """
import json, sys, numpy as np, pumice
device, (batch, rows, depth, layers) = pumice.open(), json.loads(sys.argv[1])
weight = device.pack(np.eye(depth, dtype=np.float32), quant="w8a8")

def chain(x):
    for _ in range(layers):
        x = x @ (x if batch else weight)
    return x

f, x = device.compile(chain, "npu"), np.zeros((*batch, rows, depth), np.float32)
if not batch:
    f.explain(x)
print(flush=True)
f(x)
"""


@pytest.mark.parametrize(
    ("sizes", "programs"),
    [([[], 512, 1024, 300], 1), ([[20], 32, 32, 4000], 0)],
    ids=["run", "compile"],
)
def test_short_calls_are_served_inside_one_long_request(daemon, shared, sizes, programs):
    """The long one would take many seconds. It ends when its client does."""
    weight = shared.pack(B)
    with daemon.client(BUSY, sizes) as busy:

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
        deaf.send(HEADER.pack(Kind.REQUEST, 0) + to_json({"protocol": 1, "do": "device"}))
        with pytest.raises(ConnectionError):  # the daemon hangs up on it
            while True:
                deaf.send(HEADER.pack(Kind.REQUEST, 1) + to_json({"do": "ping"}))
        assert np.array_equal(shared.matmul(A, B), product(A, B))


def test_weights_that_move_to_another_window_stay_right_for_all_their_clients():
    with Daemon(
        setup="from support import workloads; npu = workloads.with_small_windows()"
    ) as daemon:
        matrices = [random((1024, 1024), np.int8, seed) for seed in range(12)]
        small, large = random((4, 1024), np.int8), random((200, 1024), np.int8)
        with daemon.open() as one, daemon.open() as other:
            mine, theirs = ([device.pack(b) for b in matrices] for device in (one, other))
            for a, weights in ((small, mine), (large, theirs), (small, mine)):
                for weight, b in zip(weights, matrices, strict=True):
                    assert np.array_equal(a @ weight, product(a, b))
        assert "moved" in daemon.log
