"""Folders that other tools have quantised."""

import json

import numpy as np
import pytest
from support import models
from support.models import relative_error
from support.quantized import awq, compressed, fp8, gptq, quantize

from pumice.errors import ModelError
from pumice.llm import load
from pumice.llm.calibration import Calibration
from pumice.llm.folder import open_folder
from pumice.llm.imported import imported_matrix, outliers_only
from pumice.llm.measure.quality import reference_logits
from pumice.llm.rounding import round_model

IDS = models.random_ids(12)
Q = "model.layers.0.self_attn.q_proj."
METHODS = {
    **{f"gptq {bits} bits": gptq(bits, symmetric=False) for bits in (2, 3, 4, 8)},
    "gptq out of order": gptq(shuffled=True),
    "gptq with a short last group": gptq(size=64),
    "gptq v2": gptq(symmetric=False, version="gptq_v2"),
    "awq": awq(),
    **{f"packed {bits} bits": compressed(bits, 32, symmetric=False) for bits in (3, 4, 8)},
    "packed out of order": compressed(size=32, shuffled=True),
    "packed by column": compressed(),
    "int8": compressed(8, symmetric=False, form="int-quantized"),
    "fp8 blocks": fp8(),
    "fp8 with short last blocks": fp8((48, 40)),
    "fp8 with one scale": fp8(None),
}


@pytest.mark.parametrize("name", METHODS)
def test_matrices_are_expanded_exactly(name, folder):
    expected = quantize(folder, METHODS[name])
    checkpoint = open_folder(folder).checkpoint
    assert len(expected) == 14
    for matrix, values in expected.items():
        parts = [checkpoint.read(matrix, rows) for rows in (range(9), range(9, len(values)))]
        assert np.array_equal(np.concatenate(parts), values.astype(np.float32))


def test_a_zero_point_of_0_borrows_from_its_neighbour_in_gptq(folder):
    """GPTQModel subtracts 0x11111111 from each word."""

    def zero_first(tensors):
        tensors[f"{Q}qzeros"][0, 0] = np.int32(0x88888880 - 0x11111111)

    expected = quantize(folder, gptq(), zero_first)[name := f"{Q[6:]}weight"]
    found = open_folder(folder).checkpoint.read(name)
    assert np.array_equal(found[1:], expected[1:]) and (found[0, :32] >= 0).all()


def test_a_quantised_embedding_serves_as_a_tied_head(tmp_path):
    folder = models.save_tiny_model(tmp_path, tie_word_embeddings=True)
    (expected,) = quantize(folder, compressed(8, 32), only="embed_tokens.weight").values()
    assert np.array_equal(open_folder(folder).checkpoint.read("lm_head.weight"), expected)


def test_every_command_takes_a_grouped_model(tiny, folder, tmp_path, run):
    quantize(folder, gptq(8))
    with load(folder, device="emulator") as model:
        logits = model.logits(IDS)
        assert model.quant == "w8a8"
    assert relative_error(logits, reference_logits(open_folder(tiny), IDS)) < 0.08
    said = run("generate", folder, "Hi", "-n", 1, "--device", "cpu").stderr
    assert "GPTQ weights" in said and "MB of memory" in said
    assert not run("pack", folder, "-o", tmp_path / "model.pumice").returncode
    with load(tmp_path / "model.pumice", device="emulator") as model:
        assert np.array_equal(model.logits(IDS), logits)
    options = ["--original", tiny, "--max-tokens", 16, "--device", "cpu", "--json"]
    assert 0 < json.loads(run("verify", folder, *options).stdout)["file"]["mean_kl"] < 0.01
    adapter = models.save_lora(tmp_path / "adapter")
    ours, exact = (reference_logits(open_folder(x, adapter), IDS) for x in (folder, tiny))
    assert relative_error(ours, exact) < 0.08 < relative_error(ours, logits)


def with_int8_inputs(method):
    method[1]["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8, "type": "int"}
    return method


@pytest.mark.parametrize(
    ("method", "format"),
    [
        (gptq(size=-1), "w4a8-unrotated"),
        (gptq(2, -1, symmetric=False), "w4a8-unrotated"),
        (gptq(size=-1, symmetric=False), "w8a8"),
        (compressed(), "w4a8-unrotated"),
        (with_int8_inputs(compressed(8, form="int-quantized")), "w8a8-unrotated"),
        (with_int8_inputs(compressed(symmetric=False)), "w8a8-unrotated"),
        (with_int8_inputs(compressed(8, symmetric=False)), "w8a8"),
        (compressed(8), "w8a8"),
        (compressed(size=32), "w8a8"),
        (fp8(None), "w8a8"),
    ],
)
def test_matrices_with_a_scale_for_each_column_keep_their_codes(method, format, folder):
    expected, opened = quantize(folder, method), open_folder(folder)
    assert opened.quant(None) == format[:4]
    matrices = round_model(opened, opened.checkpoint, format[:4], Calibration(), None)
    assert matrices.forms["lm_head.weight"].quant == "w8a8"
    for name, values in expected.items():
        assert (matrix := matrices.read(name)).tiles.quant == format
        assert np.array_equal(matrix.values(), values.astype("f")) == (format != "w8a8")


def test_an_outlier_goes_around_kept_codes(folder):
    name, scales = f"{Q[6:]}weight", np.ones(open_folder(folder).config.hidden_size, np.float16)
    expected, scales[3:5] = quantize(folder, compressed())[name], (0, 0.25)
    checkpoint = open_folder(folder).checkpoint
    matrix = imported_matrix(checkpoint, name, "w4a8-unrotated", outliers_only(scales))
    assert matrix.balance.outliers.shape[1] == 1
    assert np.array_equal(matrix.values(), expected.astype("f"))


def test_every_command_takes_a_model_with_its_own_codes(tiny, folder, tmp_path, run):
    quantize(folder, gptq(size=-1))
    with load(folder, device="emulator") as model:
        logits, size = model.logits(IDS), model.weight_bytes
    exact, original = (reference_logits(open_folder(each), IDS) for each in (folder, tiny))
    assert relative_error(logits, exact) < 0.08 < relative_error(logits, original)
    said = run("generate", folder, "Hi", "-n", 1, "--device", "cpu").stderr
    assert "keep their own codes as w4a8" in said
    assert not run("pack", folder, "-o", tmp_path / "model.pumice", "--device", "cpu").returncode
    with load(tmp_path / "model.pumice", device="emulator") as model:
        assert model.quant == "w4a8" and np.array_equal(model.logits(IDS), logits)
    with load(folder, "w8a8", "cpu") as model:
        assert model.weight_bytes > size
    with pytest.raises(ValueError, match="codes of its own"):
        load(folder, "w4a8", "cpu", share_8bit=0.5)
    assert open_folder(folder, models.save_lora(tmp_path / "adapter")).quant(None) == "w8a8"


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        (gptq(), {"checkpoint_format": "marlin"}),
        (gptq(), {"rotation": "hadamard"}),
        (awq(), {"version": "gemv"}),
        (compressed(), {"format": "nvfp4-pack-quantized"}),
        (compressed(), {"transform_config": {"config_groups": {"u": {}}}}),
        (fp8(), {"weight_scale_semantics": "inverse"}),
        (fp8(), {"weight_block_size": [32]}),
    ],
)
def test_other_layouts_are_refused_by_name(method, settings, folder):
    quantize(folder, (method[0], method[1] | settings))
    with pytest.raises(ModelError, match=next(iter(settings))):
        open_folder(folder)


@pytest.mark.parametrize(
    ("method", "part", "change", "cause"),
    [
        (gptq(), "qzeros", None, "lacks its 'qzeros'"),
        (gptq(shuffled=True), "g_idx", None, "lacks its 'g_idx'"),
        (gptq(), "g_idx", lambda x: x - 1, "names groups beyond"),
        (gptq(), "qweight", lambda x: x[1:], "'qweight' of shape"),
        (gptq(), "qweight", lambda x: x.astype(np.int16), "type I16"),
        (awq(), "scales", lambda x: x.T, "'scales' of shape"),
        (compressed(), "weight_packed", lambda x: x[:, 1:], "'weight_packed' of shape"),
        (compressed(), "weight_scale", lambda x: x[1:], "fits no group size"),
        (compressed(symmetric=False), "weight_zero_point", None, "lacks its 'weight_zero_point'"),
        (compressed(), "weight_global_scale", lambda _: np.ones(1, "f"), "can't apply"),
        (fp8(), "weight_scale_inv", None, "lacks its 'weight_scale'"),
        (fp8(), "weight", lambda x: x.astype(np.float16), "type F16"),
    ],
)
def test_tensors_that_don_t_fit_are_refused(method, part, change, cause, folder):
    def damage(tensors):
        old = tensors.pop(Q + part, None)
        tensors |= {Q + part: change(old)} if change else {}

    quantize(folder, method, damage)
    with pytest.raises(ModelError, match=cause):
        load(folder, device="cpu")
