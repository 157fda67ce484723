import json

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load, save_file
from support import models

import pumice
from pumice.cli import main
from pumice.llm.folder import open_folder
from pumice.llm.packer import write_pack

IDS = models.random_ids(12)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return models.save_tiny_model(folder, "qwen2", tie_word_embeddings=True)


def save_adapter(base, folder, kind=peft.LoraConfig, grow=0, tables="auto", **options):
    """Returns PEFT's logits with the adapter."""
    torch.manual_seed(0)
    config = kind(**{"target_modules": ["q_proj", "down_proj"]} | options)
    model = models.transformers_model(base)
    if grow:
        model.resize_token_embeddings(models.VOCABULARY + grow, mean_resizing=False)
    model = peft.get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=tables)
    return models.logits_of(model, [*IDS, model.config.vocab_size - 1])


def logits(base, adapter):
    with pumice.llm.load(base, "f16", "cpu", adapter=adapter) as model:
        return model.logits([*IDS, model._folder.config.vocab_size - 1])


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


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return models.save_tiny_model(tmp_path_factory.mktemp("untied"), num_hidden_layers=1)


BOTH, NEW = ["embed_tokens", "lm_head"], [models.VOCABULARY, models.VOCABULARY + 1]
TOKEN_TABLES = {
    "grown": {"grow": 2},
    "shrunk": {"grow": -2},
    "grown copies": {"grow": 2, "modules_to_save": BOTH, "tables": False},
    "grown copy of one": {"grow": 2, "modules_to_save": BOTH[:1]},
    "grown copy of the other": {"grow": 2, "modules_to_save": BOTH[1:]},
    "shrunk copy of one": {"grow": -2, "modules_to_save": BOTH[:1], "tables": False},
    "grown factors": {"grow": 2, "target_modules": BOTH},
    "tied copies": {"modules_to_save": BOTH[:1], "ensure_weight_tying": True},
    "tied factors": {"target_modules": BOTH[:1], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": IDS[:3]},
    "new tokens": {"grow": 2, "trainable_token_indices": NEW},
    "only new tokens": {
        "grow": 2,
        "trainable_token_indices": dict.fromkeys(BOTH, NEW),
        "tables": False,
    },
    "tokens of each": {"trainable_token_indices": {"embed_tokens": IDS[:2], "lm_head": [7]}},
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("model", ["base", "untied"])
@pytest.mark.parametrize("options", TOKEN_TABLES.values(), ids=TOKEN_TABLES)
def test_changed_token_tables_give_pefts_logits_also_from_a_pack(request, model, tmp_path, options):
    base = request.getfixturevalue(model)
    expected = save_adapter(base, tmp_path, **options)
    ours = logits(base, tmp_path)
    assert ours.shape == expected.shape
    assert np.abs(ours - expected).max() < 5e-3 * np.abs(expected).max()
    write_pack(open_folder(base, tmp_path), "f16", tmp_path / "pack", replace=False)
    assert np.array_equal(logits(tmp_path / "pack", None), ours)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_new_rows_that_were_never_saved_are_named(untied, tmp_path):
    save_adapter(untied, tmp_path, grow=2, trainable_token_indices=NEW, tables=False)
    with pytest.raises(
        pumice.ModelError, match=r"new rows of 'lm_head.*save_embedding_layers=True"
    ):
        logits(untied, tmp_path)


def test_factors_for_other_parts_are_passed_over(base, tmp_path):
    save_adapter(base, tmp_path)
    expected, path = logits(base, tmp_path), tmp_path / "adapter_model.safetensors"
    tensors = load(path.read_bytes())
    for part in ("model.visual.blocks.0.attn.qkv", "mtp.layers.0.mlp.up_proj"):
        tensors[f"base_model.model.{part}.lora_A.weight"] = np.ones((8, 3), np.float32)
    save_file(tensors, path)
    assert np.array_equal(logits(base, tmp_path), expected)


def test_its_own_tokenizer_template_and_settings_win_also_in_a_pack(base, tmp_path):
    def seen():
        write_pack(open_folder(base, tmp_path), "f16", tmp_path / "pack", replace=True)
        with pumice.llm.load(base, device="cpu", adapter=tmp_path) as model:
            ids = model.encode_chat(chat)
        with pumice.llm.load(tmp_path / "pack", device="cpu") as model:
            assert model.encode_chat(chat) == ids
        return ids

    chat, words = [{"role": "user", "content": "[mood]"}], models.transformers_tokenizer(base)
    save_adapter(base, tmp_path)
    plain = seen()
    words.add_tokens(["[mood]"])
    words.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()  # the base model's template then serves
    assert (
        seen() == words.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] != plain
    )
    (tmp_path / "chat_template.jinja").write_text("[mood]{{ messages[0].content }}")
    assert seen() == [len(words) - 1] * 2
    models.edit_json(tmp_path / "generation_config.json", eos_token_id=[9])
    assert 9 in open_folder(base, tmp_path).end_ids - open_folder(base).end_ids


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
