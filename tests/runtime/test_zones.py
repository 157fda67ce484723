"""Weights past the address window, on emulators whose windows are shrunk."""

import errno
import gc
from contextlib import closing, suppress

import numpy as np
import pytest
from support.families import save_family
from support.faults import arm, assert_all_freed, events
from support.marks import slow
from support.models import random_ids, save_tiny_model
from support.numbers import product, random

import pumice
import pumice.llm
from pumice.compiler.weights import Resident
from pumice.driver import abi, lock
from pumice.driver.discovery import open_driver
from pumice.driver.port import LockStep
from pumice.emulator import rknpu
from pumice.emulator.kernel import IoctlError
from pumice.emulator.machine import Machine
from pumice.runtime.opening import device_on

MIB = 1 << 20
DRIVERS = ["rknpu", "rocket"]
ROWS, WIDE = random((4, 1024), np.int8), random((1024, 1536), np.int8)


def shrunk(driver, mib, **options):
    """A device with `mib` of addresses in each zone, over all its cores."""
    size = mib * MIB if driver == "rknpu" else mib * MIB // 3 // abi.PAGE * abi.PAGE
    machine = Machine(driver, window_size=size, **options)
    return device_on(open_driver(machine, driver, None), machine)


def zones_of(device):
    """The zone of each weight, oldest first."""
    return [weight.zone for weight in device._context.backend.zones._tenants.values()]


def matrices(count):
    return [random((1024, 1024), np.int8, seed=seed) for seed in range(count)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """12 MiB of int8 weights."""
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "head_dim": 128, "num_hidden_layers": 4}
    return save_tiny_model(tmp_path_factory.mktemp("wide"), **sizes)


@pytest.mark.parametrize(
    ("driver", "strict"),
    [("rknpu", True), ("rocket", False), slow("rknpu", False), slow("rocket", True)],
)
def test_a_model_in_three_windows_gives_the_logits_that_it_gives_in_one(folder, driver, strict):
    ids = random_ids(20)

    def answers(device):
        model = pumice.llm.load(folder, "w8a8", device)
        tokens = model.generate(ids, 4, temperature=0, ignore_eos=True)
        return model, model.logits(ids), [token.id for token in tokens]

    with shrunk(driver, 600) as whole:
        model, logits, tokens = answers(whole)
        assert set(zones_of(whole)) == {0}
        assert not whole._machine.counters.domain_switches
    with shrunk(driver, 7, strict=strict) as small:
        model, spread_logits, spread_tokens = answers(small)
        zones = zones_of(small)
        assert len(set(zones)) >= 3 and zones == sorted(zones)
        assert np.array_equal(spread_logits, logits) and spread_tokens == tokens
        assert not np.array_equal(model.logits(ids[::-1]), logits)
        assert small.stats.npu_macs > 20 * 10**7

        model._engine.decode([*ids[::-1], 5])
        before = small._machine.counters
        model._engine.decode([*ids[::-1], 5, 6])
        after = small._machine.counters
        switches = after.domain_switches - before.domain_switches
        assert after.submits > before.submits or driver == "rocket"  # whose clock is slow
        assert switches == (len(set(zones)) if driver == "rknpu" else 0)
        assert strict or after.python_ioctls - before.python_ioctls == switches
    assert small._machine.counters.bytes_allocated == small._machine.counters.bytes_leaked == 0
    assert getattr(small._machine._driver, "live", 0) == 0


@pytest.mark.parametrize("driver", DRIVERS)
def test_weights_make_room_for_later_calls_arrays_and_caches(driver):
    with shrunk(driver, 12, strict=True) as npu:
        values = matrices(9)
        weights = [npu.pack(b) for b in values]
        a = random((4, 1024), np.int8)

        def all_are_right():
            pairs = zip(weights, values, strict=True)
            return all(np.array_equal(npu.matmul(a, w), product(a, b)) for w, b in pairs)

        assert all_are_right()
        placed = [zones_of(npu)]
        x = npu.asarray(random((1024, 1024), np.int8, seed=20))
        cache = npu.kv_cache(4, 3, 64)
        with cache.appending(1500):
            placed.append(zones_of(npu))
        assert sum(placed[1]) > sum(placed[0])
        assert all_are_right()

        values[-1] = ~values[-1]
        weights[-1].update(values[-1])
        assert all_are_right() and zones_of(npu)[-1] > 0
        out = npu.empty((4, 1024), np.int32)
        npu.matmul(x[:4], weights[-1], out=out)
        assert np.array_equal(out.numpy(), product(x[:4].numpy(), values[-1]))


@pytest.mark.parametrize("driver", DRIVERS)
def test_what_fits_in_no_window_is_refused_and_the_device_goes_on(driver):
    with shrunk(driver, 6) as npu:
        a, b = random((4, 1024), np.int8), matrices(1)[0]
        weight = npu.pack(b)
        with pytest.raises(pumice.OutOfMemoryError, match="MiB"):
            npu.pack(np.zeros((4096, 2048), np.int8))
        with pytest.raises(pumice.OutOfMemoryError, match="MiB"):
            npu.empty(8 * MIB, np.int8)
        with pytest.raises(pumice.OutOfMemoryError):
            [npu.pack(b, spread=False) for _ in range(7)]
        assert np.array_equal(npu.matmul(a, weight), product(a, b))


@pytest.mark.parametrize("driver", DRIVERS)
def test_windows_are_used_again_once_their_weights_are_dropped(driver):
    a, b = random((4, 1024), np.int8), matrices(1)[0]
    with shrunk(driver, 3) as npu:
        visited = []
        for _ in range(35):  # each model is loaded before the last is dropped
            weights = [npu.pack(b), npu.pack(b)]
            visited.append(zones_of(npu)[-1])
        assert visited != sorted(visited)
        assert all(np.array_equal(npu.matmul(a, weight), product(a, b)) for weight in weights)


def test_weights_that_fill_a_window_exactly_make_room_for_a_call():
    a, b = random((4, 1024), np.int8), matrices(1)[0]
    with shrunk("rknpu", 4) as npu:
        weights = [npu.pack(b) for _ in range(4)]
        assert all(np.array_equal(npu.matmul(a, weight), product(a, b)) for weight in weights)
        assert max(zones_of(npu)) == 1


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_call_that_fits_no_window_is_refused_after_few_tries(driver):
    a, b, traces = random((4096, 1024), np.int8), matrices(1)[0], []

    def with_a_constant(x):
        traces.append(x.shape)
        assert len(traces) < 9
        return x @ b

    with shrunk(driver, 2) as npu:
        with pytest.raises(pumice.OutOfMemoryError):
            npu.compile(with_a_constant, "npu")(a)
        weight = npu.pack(b)
        with pytest.raises(pumice.OutOfMemoryError):
            npu.matmul(a, weight)
        assert zones_of(npu) == [2]


def test_cached_programs_give_way_in_a_window_that_no_weight_can_leave():
    a, b = random((4, 1024), np.int8), matrices(1)[0]
    with shrunk("rknpu", 4, version=(0, 9, 2)) as npu:
        functions = [npu.compile(lambda x: x @ b, "npu") for _ in range(6)]
        assert all(np.array_equal(function(a), product(a, b)) for function in functions)


def crowded(driver):
    """A device, a weight that has a program, and a call that makes the weight move."""
    npu = shrunk(driver, 3, strict=True)
    weight = npu.pack(WIDE)
    npu.matmul(ROWS, weight)
    return npu, weight, lambda: npu.empty((2 * MIB if driver == "rknpu" else MIB) * 5 // 8, np.int8)


def test_ctrl_c_as_a_weight_moves_leaves_no_program_on_its_old_copy(monkeypatch):
    def move(self, zone, move=Resident.move):
        move(self, zone)
        raise KeyboardInterrupt

    monkeypatch.setattr(Resident, "move", move)
    npu, weight, crowd = crowded("rknpu")
    with npu:
        with pytest.raises(KeyboardInterrupt):
            crowd()
        weight.update(~WIDE)
        assert np.array_equal(npu.matmul(ROWS, weight), product(ROWS, ~WIDE))


@pytest.mark.parametrize(
    ("driver", "fault"), [("rknpu", "sync_failures"), ("rocket", "allocation_failures")]
)
def test_a_fault_at_each_step_of_a_move_loses_nothing(driver, fault, monkeypatch):
    monkeypatch.setattr(gc, "collect", int)  # which takes long in a large process
    npu, weight, crowd = crowded(driver)
    with npu:
        chances = events(npu._machine, crowd, fault)[fault]
        assert chances and zones_of(npu) == [1]
    expected = product(~ROWS, WIDE)
    for after in range(chances):
        npu, weight, crowd = crowded(driver)
        with npu:
            arm(npu._machine, fault, after)
            with suppress(pumice.DeviceError):
                crowd()
            assert not getattr(npu._machine.faults, fault)
            arm(npu._machine, "timeouts")
            assert np.array_equal(npu.matmul(~ROWS, weight), expected)
        assert_all_freed(npu._machine)


def test_a_weight_that_no_domain_takes_does_not_make_the_device_run_alone(monkeypatch):
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0.02)
    with shrunk("rknpu", 3) as npu, closing(npu._machine.open(npu._machine.npu_node)) as other:
        with pytest.raises(pumice.OutOfMemoryError):
            npu.pack(np.zeros((2048, 2048), np.int8))
        assert other.lock(LockStep.SHARE)
        assert np.array_equal(npu.matmul(ROWS, WIDE[:, :64]), product(ROWS, WIDE[:, :64]))


def test_weights_that_may_not_spread_leave_making_room_to_their_owner():
    with shrunk("rknpu", 6) as npu:
        a, weight = random((4, 1024), np.int8), npu.pack(matrices(1)[0], spread=False)
        npu.matmul(a, weight)
        before = npu.stats.bytes_allocated
        with pytest.raises(pumice.OutOfMemoryError):
            npu.empty(5 * MIB, np.int8)
        assert npu.stats.bytes_allocated == before  # its program is still there


@pytest.mark.parametrize("version", [(0, 9, 2), (0, 9, 6), (0, 9, 7)])
def test_an_old_kernel_has_one_window_and_the_error_names_the_upgrade(version):
    with shrunk("rknpu", 6, version=version) as npu:
        with pytest.raises(pumice.OutOfMemoryError, match=r"upgrade .* rknpu 0\.9\.8"):
            [npu.pack(b) for b in matrices(7)]
        assert npu._machine.counters.domain_switches == 0


@pytest.mark.parametrize("build", ["ignores", "refuses"])
def test_a_kernel_that_is_built_without_domains_runs_out_of_room(monkeypatch, build):
    def switch(self, domain):
        if domain and build == "refuses":
            raise IoctlError(errno.EINVAL)
        return self.domains[0]

    monkeypatch.setattr(rknpu.Rknpu, "switch", switch)
    with shrunk("rknpu", 6) as npu, pytest.raises(pumice.OutOfMemoryError):
        [npu.pack(b) for b in matrices(7)]


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_recording_follows_weights_into_other_windows(driver, tmp_path):
    a, values = random((4, 1024), np.int8), matrices(7)
    with shrunk(driver, 6, strict=True) as npu, npu.record(tmp_path / "case.npz"):
        weights = [npu.pack(b) for b in values]
        npu.matmul(a, weights[0]), npu.matmul(a, weights[-1])
        assert zones_of(npu)[-1] > zones_of(npu)[0]
    with np.load(tmp_path / "case.npz") as trace:
        expected = np.concatenate([product(a, values[i]).ravel() for i in (0, -1)])
        assert trace["expected"].sum() == expected.sum()


@pytest.mark.parametrize("driver", ["rknpu", slow("rocket")])
def test_experts_in_several_windows_give_the_logits_that_they_give_in_one(driver, tmp_path):
    """Their tasks are rewritten at each run, so they must follow a weight that has moved."""
    sizes = {"hidden_size": 384, "moe_intermediate_size": 192, "num_experts": 8}
    folder = save_family(tmp_path, "qwen3-moe", **sizes, num_hidden_layers=6, mlp_only_layers=[])
    found = []
    for mib in (600, 7):
        with shrunk(driver, mib, strict=mib == 7) as device:
            model = pumice.llm.load(folder, "w8a8", device)
            found.append(model.logits(random_ids(3)))
            assert (len(set(zones_of(device))) > 1) == (mib == 7)
    assert np.array_equal(*found)
