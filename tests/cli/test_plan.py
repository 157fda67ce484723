import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models
from support.scripts import script

import pumice
from pumice.cli import main
from pumice.compiler import pricing
from pumice.compiler.planner import Problem
from pumice.compiler.target import Target
from pumice.host.types import Precision
from pumice.llm.model import engine_of

QWEN3_1_7B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
    "tie_word_embeddings": True,
}


@pytest.fixture
def plan(capsys):
    def run(*words):
        capsys.readouterr()
        assert main(["plan", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def qwen(tmp_path):
    models.edit_json(tmp_path / "config.json", **QWEN3_1_7B)
    return tmp_path


@pytest.mark.parametrize("dtype", ["int8", "int4", "float16"])
def test_a_plan_has_the_counts_of_the_real_call(npu, plan, dtype):
    facts = plan(300, 2500, 700, "--dtype", dtype, "--device", npu.name)
    kind = Precision[dtype.upper()].dtype
    npu.matmul(np.ones((300, 2500), kind), npu.pack(np.ones((2500, 700), kind)))
    assert (facts["tasks"], facts["submits"]) == (npu.stats.tasks, npu.stats.submits)
    on_the_clock = 1e6 * sum(npu._machine.counters.seconds) / facts["cores_used"]
    assert on_the_clock < facts["device_us"] < 1.2 * on_the_clock + 50 * facts["submits"]
    assert facts["device_us"] < facts["call_us"] and facts["kind"] == "predicted"


@pytest.mark.parametrize(("rows", "depth"), [(1, 2560), (130, 2560), (130, 4096)])
def test_w4a8_is_planned_from_its_shape_alone(npu, plan, rows, depth):
    facts = plan(rows, depth, 400, "--quant", "w4a8", "--device", npu.name)
    b = np.random.default_rng(0).standard_normal((depth, 400), np.float32)
    npu.matmul(np.ones((rows, depth), np.float32), npu.pack(b, "w4a8"))
    assert (facts["tasks"], facts["submits"]) == (npu.stats.tasks, npu.stats.submits)
    assert facts["tile"][1] > 384 and not facts["warnings"]


def test_published_schedules_are_priced_through_the_command(plan):
    fit = script("benchmarks/fit_timing.py")
    ratios = []
    for row in [row for row in fit.published() if row.steady]:
        options = {"dtype": row.precision.name.lower(), "tile": ",".join(map(str, row.tile))}
        options |= {"cores": row.sample.cores, "driver": row.driver, "mhz": row.mhz}
        facts = plan(*row.problem[:3], *(f"--{name}={value}" for name, value in options.items()))
        ratios.append(facts["device_us"] / row.sample.us)
    median, ninetieth, _ = fit.errors(ratios)
    assert median <= 0.10 and ninetieth <= 0.25


def test_a_given_tile_is_priced_as_given_and_its_faults_are_named(plan):
    narrow = plan(256, 3584, 3584, "--tile", "15,3584,3584", "--cores", 1)
    assert (narrow["tasks"], narrow["weight_bytes"]) == (18, 18 * 3584 * 3584)
    assert narrow["bound"] == "weight stream" and not narrow["warnings"]
    unsafe = plan("512x4096x8192", "--tile", "512x4096x8192", "--cores", 1)
    assert "outside" in unsafe["warnings"][0] and "buffer" in unsafe["warnings"][1]
    assert "only 0 rows" in plan(4, 16384, 64, "--tile", "4,16384,64")["warnings"][1]
    tile = (128, 1024, 12288, "--tile", "128,1024,4096")
    assert plan(*tile, "--layout", "rows")["device_us"] > 1.1 * plan(*tile)["device_us"]
    assert plan(*tile, "--mhz", 200)["device_us"] > 3 * plan(*tile)["device_us"]


SIDES = st.tuples(*[st.integers(1, 300) | st.integers(1, 1 << 24)] * 3)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(SIDES, SIDES, st.sampled_from(["rknpu", "rocket"]))
def test_no_tile_beats_the_chips_peak(shape, tile, driver):
    target = Target(driver, mhz=1000)
    form = pricing.form_of(target, Precision.FLOAT16)
    cost = pricing.given(target, form, Problem(*shape), tile).cost
    assert cost.device_us > shape[0] * shape[1] * shape[2] / (3 * 512 * 1000)
    assert cost.weight_bytes >= 2 * shape[1] * shape[2]


def test_qwen3_is_predicted_from_its_config_alone(plan, qwen, run):
    facts = plan(qwen)
    prefill, decode = facts["prefill"], facts["decode"]
    assert facts["fits"] and 1.72e9 < facts["weight_bytes"] < 1.73e9
    assert (prefill["tokens"], decode["context"]) == (512, 128)
    assert prefill["tokens_per_second"] >= 560 and prefill["host_us"] > 0
    # The real steps read what the nodes' prices say, and neither side can beat its own time.
    assert prefill["host_bytes_read_per_token"] * 512 / 6000 == pytest.approx(
        prefill["host_us"], 0.01
    )
    fastest = 512e6 / max(prefill["host_us"], prefill["device_us"])
    assert 1.2 * prefill["tokens_per_second"] < prefill["tokens_per_second_with_overlap"] < fastest
    assert 0 < decode["host_bytes_written_per_token"] < decode["host_bytes_read_per_token"]
    assert 15 <= decode["tokens_per_second"] < 33.8e9 / facts["weight_bytes"]
    for speed in (prefill, decode):
        assert 0.8 < speed["tokens_per_second_at_slow_submits"] / speed["tokens_per_second"] < 1
    assert plan(qwen, "--context", 4000)["decode"]["host_us"] > 5 * decode["host_us"]

    rocket = plan(qwen / "config.json", "--driver", "rocket")
    assert rocket["decode"]["submits"] == 0 < rocket["prefill"]["submits"]
    printed = run("plan", qwen).stdout
    assert printed.startswith("Predicted") and "at 130 us a submit" in printed
    assert printed.count("a bound") == 1


@pytest.mark.parametrize(
    ("tokens", "prefill", "overlapped", "decode"), [(512, 205, 280, 11.3), (4096, 120, 190, 8.5)]
)
def test_qwen3_4b_keeps_its_predicted_speed(plan, qwen, tokens, prefill, overlapped, decode):
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    models.edit_json(qwen / "config.json", **sizes, num_attention_heads=32)
    lengths = "--prompt", tokens, "--context", tokens
    facts = plan(qwen, "--quant", "w4a8", "--share-8bit", 0, *lengths)
    assert facts["prefill"]["tokens_per_second"] >= prefill
    assert facts["prefill"]["tokens_per_second_with_overlap"] >= overlapped
    assert facts["decode"]["tokens_per_second"] >= decode


def test_weights_may_pass_a_window_but_the_cache_may_not(plan, qwen, run):
    spread = plan(qwen, "--quant", "f16", "--prompt", 1, "--context", 20000)
    assert spread["fits"] and spread["memory_bytes"] > spread["addressable_bytes"]
    printed = run("plan", qwen, "--prompt", 1, "--context", 40000).stdout
    assert f"the KV cache's address space of 4.00 GiB holds {spread['longest_context']} " in printed
    assert "a bound" not in printed

    config = json.loads((qwen / "config.json").read_text())
    (qwen / "huge").mkdir()
    (qwen / "huge/config.json").write_text(json.dumps(config | {"intermediate_size": 1 << 18}))
    assert "no board has over 32 GiB" in run("plan", qwen / "huge", "--prompt", 1).stdout
    models.edit_json(qwen / "config.json", hidden_size=1 << 15, num_hidden_layers=1)
    assert "a matrix needs 4.6 GiB in one piece" in run("plan", qwen, "--prompt", 1).stderr


@pytest.mark.parametrize("quant", ["w8a8", "f16"])
def test_a_models_plan_has_the_counts_of_the_real_model(npu, plan, tmp_path, quant):
    folder = models.save_tiny_model(tmp_path, "qwen3", hidden_size=256, intermediate_size=2304)
    facts = plan(folder, "--device", npu.name, "--quant", quant, "--prompt=300", "--context=300")
    with pumice.llm.load(folder, quant, npu) as model:
        assert facts["weight_bytes"] == model.weight_bytes
        ids, runner = models.random_ids(301), engine_of(model)
        for phase, count in (("prefill", 300), ("decode", 301)):
            before = npu.stats
            getattr(runner, phase)(ids[:count])
            counted = (npu.stats.tasks - before.tasks, npu.stats.submits - before.submits)
            assert (facts[phase]["tasks"], facts[phase]["submits"]) == counted


@pytest.mark.parametrize("quant", ["w8a8", "f16"])
def test_so_has_a_plan_for_several_sequences(plan, tmp_path, quant):
    folder = models.save_tiny_model(tmp_path)
    one, six = (plan(folder, "--quant", quant, "--context=9", "--sequences", n) for n in "16")
    assert 1.5 < six["decode"]["tokens_per_second"] / one["decode"]["tokens_per_second"] < 6
    assert six["memory_bytes"] > one["memory_bytes"]
    with pumice.llm.load(folder, quant, "emulator") as model:
        runner, counted = engine_of(model).runner, []

        def run(parts, run=runner.run):
            before, results, after = model.device.stats, run(parts), model.device.stats
            if len(parts) == 6:
                counted.append((after.tasks - before.tasks, after.submits - before.submits))
            return results

        runner.run = run
        model.generate_batch([[n] for n in range(6)], 9, ignore_eos=True, draft=None)
    assert set(counted) == {(six["decode"]["tasks"], six["decode"]["submits"])}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("4 4", "three whole numbers"),
        ("4 4 four", "three whole numbers"),
        ("0 4 4", "from 1 to"),
        ("4 4 999999999", "from 1 to"),
        ("4 200000 4", "overflow"),
        ("4 4 4 --dtype float32", "--dtype"),
        ("4 4 4 --tile 4,4", "--tile"),
        ("4 4 4 --tile 4,0,4", "--tile"),
        ("4 4 4 --layout rows", "--tile"),
        ("4 4 4 --mhz nan", "--mhz"),
        ("4 4 4 --cores 4", "--cores"),
        ("4 4 4 --driver mesa", "--driver"),
        ("4 4 4 --quant f16 --dtype int8", "--dtype"),
        ("4 4 4 --quant q4", "quant"),
        ("4 4 4 --device cpu", "NPU"),
        ("4 4 4 --device emulator --mhz 500", "--mhz"),
        ("{qwen} --tile 4,4,4", "--tile"),
        ("{qwen} --quant q4", "quant"),
        ("{qwen} --prompt 50000", "40960"),
        ("{qwen}/absent", "no folder"),
    ],
)
def test_bad_input_gets_one_line(capsys, qwen, line, cause):
    assert main(["plan", *(word.format(qwen=qwen) for word in line.split())])
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and cause in err
