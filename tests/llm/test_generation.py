"""What happens while a model answers: seeds, stops, reuse, limits and failures."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models
from support.marks import slow
from support.models import edit_json, edit_tensors, random_ids, save_tiny_model

from pumice.errors import ContextOverflowError, DeviceError, ModelError
from pumice.llm import load
from pumice.llm.engine.scheduler import chunk_sizes
from pumice.llm.model import engine_of
from pumice.llm.pack_cache import finish_writes

PROMPT = random_ids(12)


def answer(model, prompt=PROMPT, count=8, **options):
    return [token.id for token in model.generate(prompt, count, ignore_eos=True, **options)]


@pytest.fixture
def model(tiny):
    with load(tiny, device="emulator") as model:
        yield model


def test_a_seed_repeats_an_answer(tiny, npu):
    model = load(tiny, device=npu)
    first = answer(model, temperature=1, seed=1)
    assert answer(model, temperature=1, seed=1) == first
    assert answer(model, temperature=1, seed=2) != first
    assert answer(load(tiny, device=npu), temperature=1, seed=1) == first


def test_any_end_token_ends_the_answer(model, folder):
    ids = answer(model, temperature=1, seed=0)
    edit_json(folder / "generation_config.json", eos_token_id=[models.END, ids[4]])
    generation = load(folder, device="emulator").generate(PROMPT, 8, temperature=1, seed=0)
    assert [token.id for token in generation] == ids[:4]
    assert generation.finish_reason == "stop"


def test_the_pieces_add_up_to_the_text_wherever_it_ends(model):
    for count in range(12):
        generation = model.generate("the", count, temperature=2, seed=0, ignore_eos=True)
        tokens = list(generation)
        assert (len(tokens), generation.finish_reason) == (count, "length")
        assert "".join(t.text for t in tokens) == model.decode([t.id for t in tokens])


def test_a_stop_string_ends_the_answer_and_is_left_out(model):
    options = {"max_new_tokens": 30, "temperature": 2, "seed": 0, "ignore_eos": True}
    text = "".join(token.text for token in model.generate("the", **options))
    generation = model.generate("the", stop=[text[9:13], "never"], **options)
    assert "".join(token.text for token in generation) == text[:9]
    assert generation.finish_reason == "stop"


def test_ids_that_the_tokenizer_lacks_are_never_emitted(folder):
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][models.TOKENS :].mul_(50))
    model = load(folder, device="emulator")
    assert model.logits(PROMPT)[-1].argmax() >= models.TOKENS
    assert max(answer(model) + answer(model, temperature=1, seed=0)) < models.TOKENS


@pytest.mark.parametrize("quant", ["w8a8", "f16"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    "name", ["model.norm", "model.layers.0.self_attn.k_proj", "model.layers.1.mlp.up_proj"]
)
def test_non_finite_weights_are_an_error(name, value, quant, folder):
    edit_tensors(folder, lambda tensors: tensors[f"{name}.weight"].view(-1)[3].fill_(value))
    with pytest.raises(ModelError, match="finite"):
        answer(load(folder, quant, "emulator"))


@pytest.mark.parametrize("quant", ["w8a8", "f16"])
def test_non_finite_logits_leave_the_next_request_unharmed(quant, folder, npu):
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][2].fill_(np.nan))
    model = load(folder, quant, npu)
    expected = answer(model, count=3)
    with pytest.raises(ModelError, match="non-finite logits"):
        answer(model, [*PROMPT, 2, 5])
    assert answer(model, count=3) == expected


def test_a_failed_submit_ends_the_answer_with_one_error(tiny, npu):
    model = load(tiny, device=npu, cache_bytes=0)
    expected = answer(model)
    generation = model.generate(PROMPT, 8, ignore_eos=True)
    ids = [next(generation).id, next(generation).id]
    # Decoding may be placed on the CPU. Once another request has taken its page, the answer needs
    # the NPU again.
    answer(model, [5], count=1)
    npu._machine.faults.wedged = True
    with pytest.raises(DeviceError):
        ids += (token.id for token in generation)
    assert list(generation) == []
    assert len(ids) < 8 and ids == expected[: len(ids)]


def test_a_prompt_beyond_the_context_is_refused_and_the_next_works(folder, npu):
    edit_json(folder / "config.json", max_position_embeddings=14)
    model = load(folder, device=npu)
    submits = npu.stats.submits
    with pytest.raises(ContextOverflowError, match=r"15 tokens.* 14\b"):
        model.generate(random_ids(15))
    assert npu.stats.submits == submits
    generation = model.generate(PROMPT, ignore_eos=True)
    assert (len(list(generation)), generation.finish_reason) == (3, "length")


def test_a_second_turn_computes_only_what_is_new(tiny, npu):
    model = load(tiny, "f16", npu)
    messages = [{"role": "user", "content": "what is the capital of the island? " * 8}]
    first = model.chat(messages, max_new_tokens=2)
    before = npu.stats.npu_macs
    reply = "".join(token.text for token in first)
    first_macs = npu.stats.npu_macs - before
    messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "and?"}]
    second = model.chat(messages, max_new_tokens=2)
    tokens = list(second)
    assert first.cached_tokens == 0
    assert second.cached_tokens >= first.prompt_tokens
    assert npu.stats.npu_macs - before - first_macs < first_macs / 2
    assert tokens == list(load(tiny, "f16", npu).chat(messages, max_new_tokens=2))


@pytest.mark.parametrize("quant", ["w8a8", slow("f16")])
def test_an_answer_does_not_depend_on_how_much_of_its_prompt_was_cached(quant, tiny, npu):
    ids = random_ids(300)
    model = load(tiny, quant, npu)
    expected = answer(model, ids, temperature=1, seed=0)
    for shared in [1, 100, 256, 299]:
        engine_of(model).forget()
        answer(model, ids[:shared] + [2] * 5, count=2)
        generation = model.generate(ids, 8, temperature=1, seed=0, ignore_eos=True)
        assert [token.id for token in generation] == expected
        assert generation.cached_tokens == shared


def test_a_long_prompt_shows_progress_and_can_be_cancelled(model, tiny):
    ids, seen = random_ids(700), []

    def cancel_late(done, total):
        seen.append((done, total))
        if done > 500:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        answer(model, ids, progress=cancel_late)
    assert seen == [(0, 700), (256, 700), (512, 700)]
    generation = model.generate(ids, 8, ignore_eos=True)
    assert [token.id for token in generation] == answer(load(tiny, device="emulator"), ids)
    assert generation.cached_tokens == 512


def test_interleaved_and_concurrent_answers_are_their_solo_selves(tiny):
    model = load(tiny, "f16", "emulator")
    prompts = [random_ids(5, seed) for seed in range(3)]
    solo = [answer(model, prompt) for prompt in prompts]
    steps = zip(*(model.generate(prompt, 8, ignore_eos=True) for prompt in prompts), strict=True)
    assert np.array([[token.id for token in step] for step in steps]).T.tolist() == solo
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: answer(model, prompt), prompts)) == solo


@pytest.mark.parametrize("device", models.EMULATORS)
def test_descriptors_do_not_grow_with_tensors_or_shards(device, tmp_path, monkeypatch):
    def submit_and_wait(pool, *call):
        future = pool.submit(*call)
        future.result()
        return future

    # Other threads still read ahead, but no count catches one with a file half mapped.
    for module in ("folder", "packs.placing"):
        monkeypatch.setattr(f"pumice.llm.{module}.submit", submit_and_wait)

    def most_descriptors(layers):
        folder = save_tiny_model(
            tmp_path / str(layers), shard_size="60KB", num_hidden_layers=layers
        )
        counts = []

        def count(*progress):
            finish_writes()  # the cache's thread holds descriptors until its entry is on the disk
            counts.append(len(os.listdir("/proc/self/fd")))

        gc.collect()  # earlier tests' garbage holds descriptors too
        count()
        with load(folder, device=device, progress=count) as model:
            answer(model, progress=count)
        return max(counts) - counts[0]

    assert most_descriptors(12) <= most_descriptors(1)


@pytest.mark.parametrize(
    ("prompt", "options", "error", "words"),
    [
        ([], {}, ValueError, "empty"),
        ([-1], {}, ValueError, "-1 is outside"),
        ([models.VOCABULARY], {}, ValueError, "outside the vocabulary"),
        ([[1, 2]], {}, ValueError, "one sequence"),
        ([1.5], {}, TypeError, "integers"),
        ("the", {"max_new_tokens": -1}, ValueError, "max_new_tokens"),
        ("the", {"temperature": np.nan}, ValueError, "temperature"),
        ("the", {"top_p": 0}, ValueError, "top_p"),
        ("the", {"top_k": 0.5}, ValueError, "top_k"),
        ("the", {"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        ("the", {"seed": -1}, ValueError, "seed"),
        ("the", {"stop": ""}, ValueError, "stop string"),
    ],
)
def test_a_bad_request_is_refused_at_once(prompt, options, error, words, model):
    with pytest.raises(error, match=words):
        model.generate(prompt, **options)


def test_closing_a_model_leaves_a_borrowed_device_open(tiny, npu):
    with pytest.raises(ValueError, match="w8a8, w4a8 or f16"):
        load(tiny, "q4", npu)
    with load(tiny, device=npu) as model:
        assert model.device is npu
    with pytest.raises(ModelError, match="closed"):
        model.logits([1])
    assert len(answer(load(tiny, device=npu), count=1)) == 1


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2000), st.integers(1, 2000))
def test_chunks_cover_the_prompt_in_the_fewest_calls(position, count):
    sizes = chunk_sizes(position, count)
    assert sum(sizes) == count and max(sizes) <= 256
    assert len(sizes) == -(-count // 256)


def test_chunks_follow_the_pages_where_that_is_free():
    assert chunk_sizes(192, 320) == [64, 256]
    assert chunk_sizes(250, 20) == [20]
