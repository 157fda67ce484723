"""The stated limits: each is refused clearly, and the client goes on."""

import os
import socket
from pathlib import Path

import numpy as np
import pytest
from support.daemons import Daemon
from support.models import save_tiny_model
from support.numbers import product, random

import pumice
from pumice import ops
from pumice.daemon.region import Region
from pumice.llm import load
from pumice.runtime.remote import link, protocol

A, B = random((4, 256), np.int8), random((256, 512), np.int8)
MIB = 1 << 20
FEW_FILES = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))"


@pytest.fixture(scope="module")
def small():
    with Daemon("--client-memory", "24MiB", "--max-clients", 2, setup=FEW_FILES) as started:
        yield started


@pytest.fixture
def tight(small):
    with small.open() as device:
        yield device
        assert np.array_equal(device.matmul(A, B), product(A, B))


def cache_of(device, tokens):
    cache = device.kv_cache(8, 4, 64)
    with cache.appending(tokens):
        return cache


def chain(x, length):
    for _ in range(length):
        x = x * x
    return x


@pytest.mark.parametrize(
    "make",
    [
        lambda device, i: device.empty(4 * MIB, np.int8),
        lambda device, i: device.pack(np.full((2048, 2048), i, np.int8)),
        lambda device, i: cache_of(device, 512),
    ],
    ids=["arrays", "weights", "pages"],
)
def test_what_a_client_holds_counts_against_it_alone(small, tight, make):
    held = []
    with pytest.raises(pumice.OutOfMemoryError, match=r"25,165,824 bytes.*--client-memory"):
        for i in range(7):
            held.append(make(tight, i))
    assert len(held) >= 4
    with small.open() as other:
        make(other, 0)
    del held[-2:]
    make(tight, 9)
    held.clear()


@pytest.mark.parametrize(
    "use",
    [
        lambda device: device.empty(1 << 60, np.int8),
        lambda device: cache_of(device, 10**12),
        lambda device: device.matmul(np.ones((4096, 1), np.int8), np.ones((1, 4096), np.int8)),
        lambda device: device.compile(lambda x: ops.row_max(x @ x.T))(np.ones((4096, 1), "f4")),
        lambda device: device.compile(lambda x: x + np.ones(7 * MIB, "f4"))(np.ones(1, "f4")),
        lambda device: device.matmul(*[np.broadcast_to(np.int8(1), (12000, 1, 1))] * 2),
    ],
    ids=["array", "pages", "result", "temporary", "constant", "steps"],
)
def test_one_request_beyond_the_memory(tight, use):
    with pytest.raises(pumice.OutOfMemoryError, match="--client-memory"):
        use(tight)


def test_a_program_and_its_operands_that_fit_only_apart(tight, monkeypatch):
    monkeypatch.setattr(link, "_KEPT_MAILBOX", MIB)
    with pytest.raises(pumice.OutOfMemoryError, match="--client-memory"):
        tight.compile(lambda x: ops.row_max(x * x))(np.ones(3 * MIB, np.float32))


def test_a_model_beyond_the_limit_is_refused_before_loading(small, tight, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 2}
    with pytest.raises(pumice.OutOfMemoryError, match=r"needs \d+ MB.* 25 MB.*--client-memory"):
        load(save_tiny_model(tmp_path, **sizes), "f16", tight)
    assert not small.status()["clients"][-1]["requests"]


def test_programs_make_way_and_come_back(small, tight):
    constants = [np.full(MIB, i, np.float32) for i in range(8)]
    functions = [tight.compile(lambda x, c=c: ops.row_max(x + c)) for c in constants]
    for _ in range(2):
        assert [f(np.ones(1, np.float32)) for f in functions] == list(range(1, 9))
    client = small.status()["clients"][-1]
    assert client["programs"] < 8 and client["bytes"] <= 24 * MIB


def test_a_graph_or_a_batch_that_is_too_large(tight):
    with pytest.raises(ValueError, match=r"16,384 nodes.*20,001"):
        tight.compile(chain)(np.ones(4, np.float32), 20000)
    with pytest.raises(ValueError, match="65,536 matrices"):
        tight.matmul(*[np.ones((70000, 1, 1), np.int8)] * 2)


def test_a_node_that_would_keep_the_others_waiting(shared):
    attend = shared.compile(lambda x: ops.attention(x, x, x), "cpu")
    with pytest.raises(ValueError, match="MACs in one node"):
        attend.explain(np.ones((200_000, 1, 1), np.float32))
    with pytest.raises(ValueError, match="4,096 heads"):
        attend.explain(np.ones((1, 4097, 1), np.float32))
    with pytest.raises(ValueError, match="MACs in one node"):
        a = np.broadcast_to(np.int8(1), (8000, 20000))
        shared.compile(lambda a: a @ a.T).explain(a)


def test_a_long_explanation_arrives_whole(tight):
    x = np.ones(4, np.float32)
    with pumice.open("emulator") as own:
        expected = own.compile(chain).explain(x, 1000)
    assert tight.compile(chain).explain(x, 1000) == expected
    assert len(expected) > protocol.MESSAGE_BYTES


def test_a_message_that_is_too_large(tight):
    with pytest.raises(ValueError, match="65,536 bytes"):
        tight._context.site._link.request("free", handles=[0] * 40000)


def test_too_many_clients(small, tight):
    with small.open():
        with pytest.raises(pumice.DeviceError, match="--max-clients"):
            small.open()
        assert len(small.status()["clients"]) >= 2
    small.open().close()


def descriptors(pid):
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def test_descriptors_grow_neither_with_tensors_nor_with_those_sent_along(small, tight):
    before = descriptors(os.getpid()), descriptors(small.process.pid)
    arrays = [tight.asarray(np.full(3, i, np.int32)) for i in range(1100)]
    weights = [tight.pack(np.full((32, 32), i, np.float16)) for i in range(1100)]
    link = tight._context.site._link
    with open(os.devnull) as stray:
        for _ in range(20):
            socket.send_fds(link.connection._socket, [b"?"], [stray.fileno()] * 10)
            link.request("ping")
    assert descriptors(os.getpid()) <= before[0] and descriptors(small.process.pid) <= before[1]
    assert [x.numpy()[2] for x in arrays] == list(range(1100))
    assert (np.ones(32, np.float16) @ weights[1000] == 32000).all()


def test_nobody_can_shrink_the_shared_file():
    region = Region(MIB)
    with pytest.raises(PermissionError):
        os.ftruncate(region.descriptor, 0)
    region.close()


def test_a_warning_reaches_the_client_that_caused_it():
    setup = "from support.chains import disable; disable(npu, 'matmul.int8', 'matmul.int8.rows')"
    warned = pytest.warns(RuntimeWarning, match="runs on the CPU")
    with Daemon(setup=setup) as daemon, daemon.open() as shared, warned:
        assert np.array_equal(shared.matmul(A, B), product(A, B))
