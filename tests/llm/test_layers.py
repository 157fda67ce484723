"""What the rest of pumice learns from an architecture's file, and the float32 run of that file."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
from support import models

from pumice import models as architectures
from pumice.compiler.target import Target
from pumice.llm import load
from pumice.llm.folder import open_folder
from pumice.llm.measure.prediction import predict
from pumice.llm.measure.quality import measure_quality, reference_logits
from pumice.llm.model import engine_of
from pumice.llm.packer import write_pack
from pumice.nn.attention import Attention
from pumice.nn.decoder import EMBEDDING, Block, DecoderConfig
from pumice.nn.layers import MLP

IDS = models.random_ids(12)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [("llama", {"attention_bias": True, "mlp_bias": True}), ("qwen2", {}), ("qwen3", {})],
)
def test_a_dry_run_lists_what_transformers_saves(model_type, config, tmp_path):
    folder = open_folder(models.save_tiny_model(tmp_path, model_type, **config))
    saved = {name: folder.checkpoint.shape(name) for name in folder.checkpoint.full_names}
    assert folder.config.tensors.shapes == saved
    matrices = {name: shape[::-1] for name, shape in saved.items() if len(shape) == 2}
    del matrices[EMBEDDING]
    assert folder.config.tensors.matrices == matrices


class Tapered(DecoderConfig):
    """Its second layer has half the MLP of its first, so the two aren't alike."""

    def layer(self, load, index):
        return Block(
            self.norm(load / "input_layernorm", self.hidden_size),
            Attention(load / "self_attn", self),
            self.norm(load / "post_attention_layernorm", self.hidden_size),
            MLP(load / "mlp", self.hidden_size, self.intermediate_size >> index),
        )


def test_a_new_architecture_needs_only_its_config_and_a_row(tmp_path, monkeypatch):
    def halve(tensors):
        for name, axis in (("gate", 0), ("up", 0), ("down", 1)):
            key = f"model.layers.1.mlp.{name}_proj.weight"
            tensors[key] = tensors[key].chunk(2, axis)[0].contiguous()

    path = models.save_tiny_model(tmp_path / "model", intermediate_size=2048)
    models.edit_tensors(path, halve)
    models.edit_json(path / "config.json", model_type="tapered")
    monkeypatch.setitem(architectures._READERS, "tapered", Tapered.read)
    folder = open_folder(path)
    write_pack(folder, "f16", tmp_path / "model.pumice", replace=False)
    with load(tmp_path / "model.pumice", device="emulator") as model:
        assert models.relative_error(model.logits(IDS), reference_logits(folder, IDS)) < 4e-3
        engine_of(model).prefill(IDS)
        before = model.device.stats.tasks
        engine_of(model).decode([*IDS, 3])
        plan = predict(folder.config, "f16", Target("rknpu", (0, 1, 2), 0), 12, 12)
        assert plan.decode.tasks == model.device.stats.tasks - before
        assert plan.weight_bytes == model.weight_bytes


def test_the_reference_holds_one_weight_at_a_time(tiny, monkeypatch):
    folder, read, most = open_folder(tiny), [], 0

    def watched(name, rows=None, original=folder.checkpoint.read):
        nonlocal most
        tensor = original(name, rows).copy()
        if tensor.ndim == 2 and name != EMBEDDING:
            read.append(weakref.ref(tensor))
            most = max(most, sum(each() is not None for each in read))
        return tensor

    monkeypatch.setattr(folder.checkpoint, "read", watched)
    assert np.isfinite(reference_logits(folder, IDS)).all()
    assert len(read) == len(folder.config.tensors.matrices)
    assert most == 3  # the queries, keys and values, which are one weight


def test_verify_notices_a_network_that_differs(tiny):
    folder = open_folder(tiny)
    rope = replace(folder.config.rope, frequencies=folder.config.rope.frequencies / 2)
    wrong = replace(folder, config=replace(folder.config, rope=rope))
    with load(tiny, "f16", "cpu") as model:
        same, other = (measure_quality(model, f, IDS, lambda *_: None) for f in (folder, wrong))
    assert same.mean_kl < 1e-5 and other.mean_kl > 1e-3
