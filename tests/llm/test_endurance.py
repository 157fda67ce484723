"""Models that meet a fault at every job of a step, many calls, and a very long prompt."""

import gc
import tracemalloc

import numpy as np
import pytest
from support.faults import JOB_FAULTS, arm, events
from support.marks import slow
from support.models import edit_json, random_ids, save_tiny_model
from support.processes import resident_bytes

import pumice
from pumice.compiler import timing
from pumice.compiler.target import Target
from pumice.driver.discovery import open_driver
from pumice.llm import load
from pumice.llm.model import engine_of
from pumice.runtime.opening import device_on, emulated_machine

HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


@pytest.fixture(scope="module")
def either(request, tiny, tmp_path_factory):
    if request.param == "llama":
        return tiny
    return save_tiny_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", **HYBRID)


@pytest.mark.parametrize(
    ("driver", "either"),
    [("rknpu", "qwen3_5"), ("rocket", "llama"), slow("rknpu", "llama"), slow("rocket", "qwen3_5")],
    indirect=["either"],
)
def test_a_fault_at_any_job_of_a_prefill_or_a_decoding_step_changes_no_bit(driver, either):
    """Each step builds on what the steps before it left in the cache and the recurrent state."""
    ids = random_ids(1000)

    def steps(size, count, before_each):
        machine = emulated_machine(driver, strict=True)
        # By its own timings rocket would leave decoding to the CPU.
        target = Target(driver, (0, 1), fitted=timing.profile("rknpu"))
        with device_on(open_driver(machine, None, (0, 1)), machine, target) as npu:
            runner = engine_of(load(either, device=npu))
            step = runner.decode if size == 1 else lambda ids: runner.prefill(ids)[0]
            runner.prefill(ids[:8])
            (jobs,) = events(machine, lambda: step(ids[: 8 + size]), "timeouts").values()
            logits = []
            for job in range(count or jobs):
                before_each(machine, job)
                logits.append(step(ids[: 8 + size * (job + 2)]))
            return np.array(logits), npu.stats.retries

    def fail(machine, job):
        machine.faults.head_start = job % 2
        arm(machine, JOB_FAULTS[job % 3], after=job)

    for size in (1, 5):
        logits, retries = steps(size, None, fail)
        expected, none = steps(size, len(logits), lambda *_: None)
        assert retries == len(logits) >= 9 and not none
        assert np.array_equal(logits, expected)
        assert not np.array_equal(logits[1:], expected[:-1])


def test_the_second_try_would_show_if_it_changed_a_state_twice(tmp_path, monkeypatch):
    """The control: a recurrent state that is updated in place takes its tokens in twice."""
    folder = save_tiny_model(tmp_path, "qwen3_5_text", **HYBRID)
    with pumice.open("emulator") as npu:
        runner, ids = engine_of(load(folder, device=npu)), random_ids(9)
        pool = runner.runner.pool._held

        def in_place(batch, lay_out=pool.lay_out):
            words, *tables = lay_out(batch)
            if batch[0].rows == 1:
                words[6] = words[5]
            return [words, *tables]

        def decoded(faults):
            runner.forget()
            runner.prefill(ids[:8])
            arm(npu._machine, "timeouts", after=4, count=faults)
            return runner.decode(ids)

        expected = decoded(0)
        assert np.array_equal(decoded(1), expected)
        monkeypatch.setattr(pool, "lay_out", in_place)
        assert np.array_equal(decoded(0), expected) and not np.array_equal(decoded(1), expected)


@pytest.mark.parametrize("count", [200, slow(500)])
@pytest.mark.parametrize("device", ["emulator", slow("emulator:rocket")])
def test_memory_stays_flat_over_many_calls(device, count, tiny):
    def calls(seeds, kept):
        for seed in seeds:
            kept(list(model.generate(random_ids(1 + seed % 16, seed), 2, ignore_eos=True)))
        gc.collect()
        on_device = model.device._machine.counters.bytes_allocated
        return np.array([tracemalloc.get_traced_memory()[0], on_device, resident_bytes()])

    with load(tiny, device=device, cache_bytes=1 << 20) as model:
        calls(range(32), len)
        tracemalloc.start()
        try:
            start = calls(range(32), len)
            end = calls(range(32, 32 + count), len)
            hoard = []
            control = calls(range(16), lambda _: hoard.append(np.ones(1024)))
        finally:
            tracemalloc.stop()
    in_python, on_device, in_all = end - start
    assert in_python < 100 * count < (control - end)[0]
    assert on_device == 0 and in_all < 8192 * count


def test_a_prompt_of_8000_tokens_shows_progress_can_be_cancelled_and_is_reused(tmp_path):
    folder = save_tiny_model(tmp_path, num_hidden_layers=1, num_key_value_heads=1)
    edit_json(folder / "config.json", max_position_embeddings=8192)
    ids, seen = random_ids(8000), []

    def cancel_halfway(done, total):
        seen.append(done)
        if done == 4096:
            raise KeyboardInterrupt

    with load(folder, device="emulator") as model:
        with pytest.raises(KeyboardInterrupt):
            list(model.generate(ids, 1, progress=cancel_halfway))
        assert seen == list(range(0, 4097, 256))
        for prompt, cached in ((ids, 4096), ([*ids, 5, 6], 8000)):
            generation = model.generate(prompt, 1, ignore_eos=True)
            assert len(list(generation)) == 1 and generation.cached_tokens == cached
