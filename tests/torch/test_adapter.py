import json

import numpy as np
import peft
import pytest
import torch
from support import models

import pumice
from pumice.cli import main

IDS = models.random_ids(12)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return models.save_tiny_model(folder, "qwen2", tie_word_embeddings=True)


def save_adapter(base, folder, kind=peft.LoraConfig, **options):
    """Returns PEFT's logits with the adapter."""
    torch.manual_seed(0)
    config = kind(**{"target_modules": ["q_proj", "down_proj"]} | options)
    model = peft.get_peft_model(models.transformers_model(base), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return models.logits_of(model, IDS)


def logits(base, adapter):
    with pumice.llm.load(base, "f16", "cpu", adapter=adapter) as model:
        return model.logits(IDS)


ADAPTERS = {
    "every layer": {"target_modules": "all-linear", "r": 4, "lora_alpha": 9},
    "rank stabilised": {"use_rslora": True, "lora_alpha": 3},
    "patterns": {"rank_pattern": {"^model.layers.1.*q_proj": 2}, "alpha_pattern": {"down_proj": 1}},
    "tied embedding": {"target_modules": ["embed_tokens"]},
    "tied head": {"target_modules": ["lm_head"]},
    "whole modules": {"modules_to_save": ["lm_head", "input_layernorm"]},
    "biases": {"bias": "all"},
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("options", ADAPTERS.values(), ids=ADAPTERS)
def test_gives_pefts_logits(base, tmp_path, options):
    expected = save_adapter(base, tmp_path, **options)
    tolerance = 5e-3 * np.abs(expected).max()
    assert np.abs(logits(base, tmp_path) - expected).max() < tolerance
    assert np.abs(logits(base, None) - expected).max() > 10 * tolerance


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"kind": peft.LoHaConfig}, "LOHA"),
    ],
)
def test_other_kinds_are_refused_by_name(base, tmp_path, options, word):
    save_adapter(base, tmp_path, **options)
    with pytest.raises(pumice.ModelError, match=f"{word}.*merge_and_unload"):
        logits(base, tmp_path)


@pytest.mark.parametrize(
    ("sizes", "words"), [({"num_hidden_layers": 3}, "no place"), ({"hidden_size": 32}, "shape")]
)
def test_another_models_adapter_is_refused(base, tmp_path, sizes, words):
    other = models.save_tiny_model(tmp_path / "other", **sizes)
    save_adapter(other, tmp_path / "adapter")
    with pytest.raises(pumice.ModelError, match=f"{words}.*trained on, .*other"):
        logits(base, tmp_path / "adapter")


def test_wrong_and_damaged_folders(base, tmp_path):
    def refused(adapter, words):
        with pytest.raises(pumice.ModelError, match=words):
            logits(base, adapter)

    refused(tmp_path / "absent", "no folder")
    refused("", "no folder")
    refused(tmp_path, "no adapter_config.json")
    refused(base, "whole model")
    save_adapter(base, tmp_path)
    models.edit_json(tmp_path / "adapter_config.json", rank_pattern={"(": 1})
    refused(tmp_path, "bad pattern")
    weights = tmp_path / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8])
    refused(tmp_path, "truncated")
    weights.rename(tmp_path / "adapter_model.bin")
    refused(tmp_path, "pickled")


def test_verify_holds_the_merged_model_against_float32(base, tmp_path, capsys):
    save_adapter(base, tmp_path)
    results = []
    for extra in ([], ["--adapter", str(tmp_path)]):
        options = ["--quant", "f16", "--device", "cpu", "--max-tokens", "16", "--json"]
        assert main(["verify", str(base), *options, *extra]) == 0
        results.append(json.loads(capsys.readouterr().out))
    assert results[1]["mean_kl"] < 1e-4
    assert abs(results[1]["perplexity"] / results[0]["perplexity"] - 1) > 0.01
