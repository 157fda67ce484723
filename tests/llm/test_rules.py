"""What ends an answer, and the settings of generation_config.json, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from support import models
from support.serving import HELLO, Script

from pumice.errors import ModelError
from pumice.llm import load, rules
from pumice.llm.sampling import Sampler, Sampling
from pumice.store.settings import Settings

PROMPT = [5, 6, 7, 8]


def answer(folder, *arguments, theirs=None, **settings):
    """With `theirs`, the logits are that model's, so that no rounding can change a token."""
    (folder / "generation_config.json").write_text(json.dumps(settings))
    with load(folder, device="cpu") as model:
        if theirs:
            Script(model).runner.run = lambda parts: [
                models.logits_of(theirs, part.sequence.ids)[-1:] for part in parts
            ]
        tokens = model.generate(PROMPT, *arguments, progress=lambda *_: None)
        return [token.id for token in tokens]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A model with no padding in its vocabulary, transformers' copy, and its greedy answer."""
    folder = models.save_tiny_model(tmp_path_factory.mktemp("rules"), vocab_size=models.TOKENS)
    theirs = models.transformers_model(folder)
    return folder, theirs, models.greedy_ids_of(theirs, PROMPT, 12)


CASES = {
    "suppress_tokens": lambda ids: [ids[1], ids[4]],
    "begin_suppress_tokens": lambda ids: ids[:1],
    "bad_words_ids": lambda ids: [ids[2:4], [PROMPT[-1], ids[9]]],
    "sequence_bias": lambda ids: [[ids[1:3], -9.0], [[77], 1.5]],
    "no_repeat_ngram_size": lambda ids: 1,
    "min_new_tokens": lambda ids: 9,
    "min_length": lambda ids: 13,
    "max_new_tokens": lambda ids: 3,
    "max_length": lambda ids: 7,
}


@pytest.mark.parametrize("name", CASES)
def test_a_setting_gives_the_text_of_transformers(name, plain, one_torch_thread):
    folder, theirs, usual = plain
    end = usual[2] if name.startswith("min_") else 0
    base = {"eos_token_id": end, "pad_token_id": 0, "max_length": 24}
    settings = base | {name: CASES[name](usual)}
    config = transformers.GenerationConfig(**settings)
    prompt = torch.tensor([PROMPT])
    expected = theirs.generate(prompt, config, attention_mask=torch.ones_like(prompt))
    expected = [id for id in expected[0, len(PROMPT) :].tolist() if id != end]
    assert answer(folder, theirs=theirs, **settings) == expected
    assert answer(folder, theirs=theirs, **base) != expected


@pytest.mark.parametrize(
    ("name", "value", "warper"),
    [
        ("min_p", 0.1, transformers.MinPLogitsWarper),
        ("typical_p", 0.6, transformers.TypicalLogitsWarper),
        ("epsilon_cutoff", 0.003, transformers.EpsilonLogitsWarper),
        ("eta_cutoff", 0.05, transformers.EtaLogitsWarper),
    ],
)
def test_a_filter_keeps_what_transformers_keeps(name, value, warper):
    logits = np.random.default_rng(0).normal(0, 3, 2000).astype(np.float32)
    sampling = Sampling.read(Settings({"do_sample": True, name: value}, ""))
    ids, _ = Sampler(sampling, 0, [], []).candidates(logits)
    kept = warper(value)(None, torch.from_numpy(logits)[None])[0].isfinite()
    assert ids.tolist() == np.flatnonzero(kept).tolist() and 1 < len(ids) < 200


def test_every_setting_of_transformers_is_followed_or_refused_or_leaves_the_text_alone():
    followed = {*CASES, *vars(Sampling()), "do_sample", "stop_strings", "eos_token_id"}
    refused = {*rules._NOT_BUILT, *rules._NOT_BUILT_IF_SAMPLING, *rules._NOT_BUILT_IF_GREEDY}
    with_beams = {"early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups"}
    harmless = ("cache", "assistant", "output", "compile", "lookbehind", "return", "_token_id")
    rest = {
        *("use_mtp", "prompt_lookup_num_tokens", "max_matching_ngram_size", "speculation_type"),
        *("renormalize_logits", "remove_invalid_values", "low_memory", "prefill_chunk_size"),
        *("continuous_batching_config", "transformers_version"),
    }
    names = {name for name in vars(transformers.GenerationConfig()) if name[0] != "_"}
    unknown = names - followed - refused - with_beams - rest
    assert not [name for name in unknown if not any(word in name for word in harmless)]


def test_what_is_not_followed_is_refused_by_name(folder):
    assert answer(
        folder, 1, num_beams=1, top_h=0.4, length_penalty=2, max_length=-1, guidance_scale=None
    )
    with pytest.raises(ModelError, match=r"generation_config\.json sets num_beams, top_h, which"):
        answer(folder, 1, num_beams=4, top_h=0.4, do_sample=True)
    with load(folder, device="cpu") as model:
        assert model.logits(PROMPT).any()
    with pytest.raises(ModelError, match="'bad_words_ids' must hold lists of token ids"):
        answer(folder, 1, bad_words_ids=[["rude"]])
    with pytest.raises(ModelError, match="forbids every next token"):
        answer(folder, 1, suppress_tokens=[*range(models.TOKENS)], repetition_penalty=1.2)


def test_an_older_model_has_its_settings_in_its_config(folder):
    (folder / "generation_config.json").unlink()
    models.edit_json(folder / "config.json", suppress_tokens=[7], max_length=20)
    found = rules.Rules.read(rules.generation_settings(folder))
    assert (found.suppress_tokens, found.max_length) == ([7], 0)


def test_a_chat_also_ends_where_the_tokenizer_and_the_template_say(folder):
    def text(generation):
        return "".join(token.text for token in generation), generation.finish_reason

    template = models.TEMPLATE.replace("<|turn|>", "").replace("{{ eos_token }}", "<|turn|>")
    models.edit_json(folder / "tokenizer_config.json", chat_template=template)
    models.edit_json(folder / "generation_config.json", eos_token_id=0, stop_strings=["9"])
    with load(folder, device="cpu") as model:
        script, quiet = Script(model), {"progress": lambda *_: None}
        for end in ("<|turn|>", "</s>"):
            script.say(f"1{end}2<s>3")
            assert text(model.chat(HELLO, **quiet)) == ("1", "stop")
            assert text(model.generate(PROMPT, **quiet)) == ("12", "stop")
            assert text(model.generate(PROMPT, stop=end, **quiet)) == ("1", "stop")
            assert text(model.chat(HELLO, max_new_tokens=5, ignore_eos=True, **quiet))[0] == "123"
        script.say("890")
        assert text(model.chat(HELLO, **quiet)) == ("8", "stop")
