"""Weights past the address window, on emulators whose windows are shrunk."""

import errno

import numpy as np
import pytest
from support.models import random_ids, save_tiny_model
from support.numbers import product, random

import pumice
import pumice.llm
from pumice.driver import abi
from pumice.driver.discovery import open_driver
from pumice.emulator import rknpu
from pumice.emulator.kernel import IoctlError
from pumice.emulator.machine import Machine
from pumice.runtime.opening import device_on

MIB = 1 << 20
DRIVERS = ["rknpu", "rocket"]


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


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("driver", DRIVERS)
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

        model._context.decode([*ids[::-1], 5])
        before = small._machine.counters
        model._context.decode([*ids[::-1], 5, 6])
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


def test_an_old_kernel_has_one_window():
    with shrunk("rknpu", 6, version=(0, 9, 2)) as npu, pytest.raises(pumice.OutOfMemoryError):
        [npu.pack(b) for b in matrices(7)]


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
