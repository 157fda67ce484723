"""Balanced 8-bit models, and 4-bit ones: their calibration, its journal, and their packs."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from support import gguf_files, models, quantized
from support.cli import assert_refused
from support.families import save_family

import pumice
from pumice.llm import calibration, footprint, load, pack_cache, rounding
from pumice.llm.engine.scheduler import MOST_SEQUENCES
from pumice.llm.folder import open_folder
from pumice.llm.measure.quality import reference_logits
from pumice.llm.model import engine_of, formats_of
from pumice.llm.packs.placing import place_network
from pumice.nn.decoder import HEAD
from pumice.quantize import calibrate, samples, texts
from pumice.quantize.walk import Walk
from pumice.runtime.device import backend_of

IDS = models.random_ids(24)
TEXT = "\n".join([texts.MIXTURE, *texts.QUESTIONS])
DOWN = "layers.0.mlp.down_proj.weight"
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty cache, and a short calibration."""
    pack_cache.finish_writes()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(calibration, "SEQUENCES", 8)
    monkeypatch.setattr(calibration, "LENGTH", 32)
    return tmp_path / "cache" / "pumice" / "packs"


@pytest.fixture
def rounded(monkeypatch):
    """Lists the matmuls that are rounded to 4 bits, by their shapes."""
    seen, original = [], calibrate.round_narrow
    monkeypatch.setattr(
        calibrate, "round_narrow", lambda w, *rest: seen.append(w.shape) or original(w, *rest)
    )
    return seen


def logits(source, quant="w4a8", device="cpu", **options):
    with load(source, quant, device, **options) as model:
        return model.logits(IDS)


def loss(folder, found):
    expected = reference_logits(open_folder(folder), IDS)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def forget_packs(home):
    pack_cache.finish_writes()
    for path in home.glob("*.pumice"):
        path.unlink()


def enlarge_inputs(folder, factor):
    """The model stays the same function, but two inputs of one matmul grow by `factor`."""

    def change(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"][[5, 70]] *= factor
        tensors[f"model.{DOWN}"][:, [5, 70]] /= factor

    models.edit_tensors(folder, change)


@pytest.mark.parametrize(("factor", "outliers"), [(110, 0), (1e5, 2)])
def test_large_inputs_cost_8_bits_little(folder, factor, outliers, run, tmp_path, monkeypatch):
    usual = loss(folder, logits(folder, "w8a8"))
    enlarge_inputs(folder, factor)
    found = logits(folder, "w8a8", "emulator")
    assert loss(folder, found) < 1.3 * usual
    with load(folder, device="emulator") as model:  # its sequences still share their runs
        assert engine_of(model).runner.widths[0] == MOST_SEQUENCES

    pack = tmp_path / "pack"
    assert not run("pack", folder, "-o", pack).returncode
    assert np.array_equal(logits(pack, None, "emulator"), found)
    assert open_folder(pack).checkpoint.file.balance(DOWN).outliers.shape == (64, outliers)
    weights = open_folder(folder).checkpoint.read(DOWN).T
    with pumice.open("cpu") as cpu:
        read = np.eye(96, dtype=np.float32) @ pumice.load_weights(pack, cpu)[DOWN]
    assert models.relative_error(read, weights) < 0.03

    monkeypatch.setenv("PUMICE_CACHE_GB", "0")
    monkeypatch.setattr(rounding, "measure_scales", lambda *_: {})
    assert loss(folder, logits(folder, "w8a8")) > 2 * usual


@pytest.mark.parametrize(
    ("kind", "config"),
    [("llama", {"tie_word_embeddings": True}), ("qwen2", {}), ("qwen3_5_text", HYBRID)],
)
def test_every_architecture_calibrates(kind, config, tmp_path, run, monkeypatch):
    path = models.save_tiny_model(tmp_path / "model", kind, **config)
    folder = open_folder(path)
    walk = Walk(folder.config, folder.checkpoint, len(IDS))
    stream = walk.start(IDS)
    for index, cut in enumerate(walk.cuts[:-1]):
        stream = walk.advanced(index, stream, stream[0] @ cut.weights.read())
    walked = stream[0] @ walk.cuts[-1].weights.read()
    assert loss(path, walked) < 1e-5
    assert sorted(cut.weights.names for cut in walk.cuts) == sorted(folder.config.tensors.joined)

    narrow, half, wide = (logits(path, share_8bit=share) for share in (0, 0.5, 1))
    assert loss(path, wide) < 0.1 and loss(path, wide) < loss(path, half) < loss(path, narrow) < 0.8
    options = "--quant", "w4a8", "--share-8bit", 0.5, "--device", "cpu"
    monkeypatch.setenv("PUMICE_CACHE_GB", "0")  # so that it calibrates again
    pack = tmp_path / "pack"
    assert not run("pack", path, "-o", pack, *options).returncode
    assert np.array_equal(logits(pack, None), half)
    has_embedding = "tensors/embed_tokens.weight" in open_folder(pack).checkpoint.file.entries
    assert has_embedding != folder.config.tied_head


@pytest.mark.parametrize(("kind", "config"), [("llama", {}), ("qwen3_5_text", HYBRID)])
def test_samples_follow_the_model_in_any_batch(kind, config, tmp_path, monkeypatch):
    folder = open_folder(models.save_tiny_model(tmp_path, kind, **config))
    prompts, quiet = [[5], [6, 7, 8], [9]], lambda *_: None
    monkeypatch.setattr(samples, "_drawn", lambda logits, *_: int(logits.argmax()))
    with pumice.open("emulator") as npu:
        matrices = rounding.round_model(folder, folder.checkpoint, "f16", None, None)
        network, _ = place_network(folder.config, folder.checkpoint, matrices, npu, quiet)
        together = samples.own_samples(network, npu, prompts, 8, [], quiet)
        monkeypatch.setattr(samples, "_MOST_CACHE_BYTES", 3 * network.geometry.page_bytes - 1)
        assert samples.own_samples(network, npu, prompts, 8, [], quiet) == together
    for prompt, ids in zip(prompts, together, strict=True):
        likeliest = reference_logits(folder, ids).argmax(axis=1).tolist()
        assert ids == prompt + likeliest[len(prompt) - 1 : -1]


def test_the_matrix_that_matters_stays_at_8_bits(folder):
    def change(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight")) and name != f"model.{DOWN}":
                tensor *= 0.01

    models.edit_tensors(folder, change)
    formats = formats_of(load(folder, "w4a8", "cpu", share_8bit=0.11))
    assert [name for name in formats if formats[name] == "w8a8"] == [HEAD, DOWN]


def test_an_interrupted_calibration_goes_on_to_the_same_bits(tiny, rounded, home, monkeypatch):
    def interrupt(done, total):
        if len(rounded) == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        logits(tiny, progress=interrupt)
    with monkeypatch.context() as patch:
        patch.setattr(rounding, "own_samples", None)
        resumed = logits(tiny)
    assert len(rounded) == 8
    assert load(tiny, "w4a8", "cpu")._cached
    assert not np.array_equal(logits(tiny, share_8bit=0.6), resumed) and len(rounded) == 8

    forget_packs(home)
    (step,) = home.glob("*.calibration/3.pumice")
    step.write_bytes(step.read_bytes()[:-1] + b"?")
    assert np.array_equal(logits(tiny), resumed) and len(rounded) == 16


def test_a_mixture_s_calibration_is_saved_with_its_choices(rounded, home, tmp_path):
    def interrupt(done, total):
        if len(rounded) == 3:  # between an expert's two products
            raise KeyboardInterrupt

    folder = save_family(tmp_path / "mixture", "granite-moe", num_hidden_layers=1)
    with pytest.raises(KeyboardInterrupt):
        logits(folder, progress=interrupt)
    resumed = logits(folder)
    assert len(rounded) == 4
    pack_cache.finish_writes()
    shutil.rmtree(home)
    assert np.array_equal(logits(folder), resumed) and len(rounded) == 8


def test_a_calibration_is_of_one_model_and_outlasts_the_cache(folder, rounded, home, run):
    before = logits(folder)
    pack_cache.finish_writes()
    entries = json.loads(run("cache", "--json").stdout)["entries"]
    assert sorted((each["kind"], each["quant"]) for each in entries) == [
        ("calibration", "w4a8"),
        ("pack", "w4a8"),
    ]
    enlarge_inputs(folder, 1e5)
    after = logits(folder, progress=lambda *_: len(rounded) == 12 and pack_cache.shrink(0))
    assert len(rounded) == 16 and loss(folder, after) < 1.3 * loss(folder, before)
    pack_cache.finish_writes()
    assert not run("cache", "clear").returncode and not list(home.iterdir())


def test_a_text_calibrates_alike_however_it_was_saved(tiny, rounded, tmp_path, monkeypatch):
    own = logits(tiny)
    monkeypatch.setattr(rounding, "own_samples", None)
    (path := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    first = logits(tiny, calibration=path)
    path.write_text(TEXT + "\n", "utf-16", newline="\r\n")
    assert np.array_equal(logits(tiny, calibration=path), first) and len(rounded) == 16
    path.write_text(TEXT[::-1] * 9, "utf-8")
    assert len({x.tobytes() for x in (own, first, logits(tiny, calibration=path))}) == 3


def test_verify_and_plan_know_each_matrixs_format(tiny, run, tmp_path):
    options = "--quant", "w4a8", "--share-8bit", 0.4
    pack = tmp_path / "pack"
    assert not run("pack", tiny, "-o", pack, *options).returncode
    short = "--max-tokens", 20, "--json", "--device", "emulator"
    facts = json.loads(run("verify", tiny, *options, *short).stdout)
    assert facts["mean_kl"] == pytest.approx(
        (facts["first_token_kl"] + 19 * facts["later_kl"]) / 20
    )
    assert set(facts["formats"]) == {"w4a8", "w8a8"}
    of_pack = json.loads(run("verify", pack, "--original", tiny, *short).stdout)
    assert of_pack["mean_kl"] == facts["mean_kl"]
    assert json.loads(run("verify", pack, *short).stdout)["mean_kl"] < facts["mean_kl"] / 10
    planned = json.loads(run("plan", pack, "--json").stdout)["weight_bytes"]
    assert planned == load(pack, device="emulator").weight_bytes
    assert facts["bytes_per_weight"] == planned / (64 * (models.VOCABULARY + 2 * 480))
    assert_refused(run("verify", pack, *options), "rounded already")


def test_bad_options_are_refused_before_any_rounding(tiny, run, rounded, tmp_path):
    (short := tmp_path / "short.txt").write_text("Too short.")
    (binary := tmp_path / "binary").write_bytes(b"\xff\xd8\xff\xe0 picture")
    for options, words in (
        (["--share-8bit", 25], "from 0 to 1"),
        (["--share-8bit", "nan"], "from 0 to 1"),
        (["--calibration", short], "needs 248"),
        (["--calibration", binary], "not UTF-8"),
        (["--calibration", tmp_path / "absent"], "absent"),
    ):
        assert_refused(run("generate", tiny, "hi", "--quant", "w4a8", *options), words)
    assert_refused(run("generate", tiny, "hi", "--share-8bit", 0.5), "--quant w4a8")
    assert not rounded


def test_the_model_that_wrote_the_samples_is_gone_before_the_rounding(tiny):
    held = {}

    @contextmanager
    def stage(title):
        yield lambda *_: held.update({title: backend_of(cpu).bytes_allocated})

    folder, chosen = open_folder(tiny), calibration.Calibration(stage=stage)
    with pumice.open("cpu") as cpu:
        rounding.round_model(folder, folder.checkpoint, "w4a8", chosen, cpu)
    assert held["Calibrating"] == 0 < held["Writing samples"]


def test_a_calibration_that_can_t_fit_is_refused_at_once(tiny, rounded, tmp_path, monkeypatch):
    (path := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    monkeypatch.setattr(footprint, "sequence_bytes", lambda _: 10**8)
    least = footprint.calibration_memory(open_folder(tiny), samples=False)
    for available, cure in ((least - 1, "pumice pack"), (least, "--calibration FILE")):
        monkeypatch.setattr(footprint, "available_memory", lambda *_, n=available: (n, "machine"))
        with pytest.raises(pumice.OutOfMemoryError, match=f"Calibrating .* needs 86. MB .*{cure}"):
            logits(tiny)
    assert not rounded
    assert loss(tiny, logits(tiny, calibration=path)) < 0.8


@pytest.mark.parametrize("source", ["gguf", "gptq"])
def test_a_model_that_was_rounded_elsewhere_calibrates(source, folder, rounded, tmp_path):
    if source == "gguf":
        path = tmp_path / "model.gguf"
        gguf_files.write(path, *gguf_files.read_folder(folder), gguf_files.Type.Q8_0)
    else:
        quantized.quantize(path := folder, quantized.gptq(8))
    assert loss(path, logits(path, "w8a8")) < 0.1 < loss(path, logits(path)) < 0.8
    assert len(rounded) == 8


def test_a_model_without_a_tokenizer_calibrates(folder):
    (folder / "tokenizer.json").unlink()
    assert loss(folder, logits(folder, "w8a8")) < 0.1 < loss(folder, logits(folder)) < 0.8


def test_damaged_weights_are_named(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    models.edit_tensors(folder, lambda tensors: tensors[f"model.{DOWN}"][0].fill_(np.nan))
    (path := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    for options in ({}, {"calibration": path}):
        with pytest.raises(pumice.ModelError, match="non-finite"):
            logits(folder, **options)
