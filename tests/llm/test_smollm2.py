"""A real model against transformers in float32. It is downloaded on first use."""

import json
from pathlib import Path

import pytest
from support import models
from support.marks import slow

from pumice.llm import load
from pumice.llm.folder import open_folder
from pumice.llm.measure.quality import reference_logits

LICENCE = Path(__file__).parents[2] / "LICENSE"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# Of a prompt, only the last token goes through the last layer's MLP and the head.
LAYER_WEIGHTS = 576 * (30 * (576 + 192 + 192 + 576) + 29 * 3 * 1536)
HEAD_WEIGHTS = 576 * (3 * 1536 + 49152)
# The MACs of one query against one token, in all layers.
ATTENTION = 30 * 2 * 576

each_size = pytest.mark.parametrize(
    ("device", "expected"),
    [("emulator", 128), *(slow(device, 512) for device in models.EMULATORS)],
    indirect=["expected"],
    scope="module",
)


def macs_of(model, generation, tokens):
    """What the next tokens take on the NPU and on the CPU."""
    before = model.device.stats
    for _ in range(tokens):
        next(generation)
    after = model.device.stats
    return after.npu_macs - before.npu_macs, after.cpu_macs - before.cpu_macs


@pytest.fixture(scope="module")
def source():
    return open_folder(models.SMOLLM2)


@pytest.fixture(scope="module")
def expected(request, source):
    """The start of the Apache licence, its logits, and greedy tokens after its first 64."""
    ids = source.tokenizer.encode(LICENCE.read_text())[: request.param]
    theirs = models.transformers_model(source.path)
    return (
        ids,
        models.logits_of(theirs, ids),
        models.greedy_ids_of(theirs, ids[:64], len(ids) // 16),
    )


@each_size
def test_f16_matches_transformers(device, expected):
    ids, logits, greedy = expected
    with load(models.SMOLLM2, "f16", device) as model:
        assert models.mean_kl(model.logits(ids), logits) <= 1e-4
        assert [
            token.id for token in model.generate(ids[:64], len(greedy), ignore_eos=True)
        ] == greedy


@each_size
def test_w8a8_is_close_to_transformers_and_runs_on_the_npu(device, expected, source):
    ids, logits, _ = expected
    with load(models.SMOLLM2, device=device) as model:
        ours = model.logits(ids)
        # The lower bound is a control: the bound of f16 tells the two precisions apart.
        assert 1e-4 < models.mean_kl(ours, logits) <= 0.01
        assert (ours.argmax(-1) == logits.argmax(-1)).mean() >= 0.93

        generation = model.generate(ids[60:124], 5, ignore_eos=True)
        prefill, decode = macs_of(model, generation, 1), macs_of(model, generation, 4)
        if device == "emulator":
            # A prompt's attention is on the NPU too. Decoding's is on the CPU.
            assert prefill == (64 * (LAYER_WEIGHTS + 64 * ATTENTION) + HEAD_WEIGHTS, 0)
            assert decode == (4 * (LAYER_WEIGHTS + HEAD_WEIGHTS), sum(range(65, 69)) * ATTENTION)
        else:
            assert prefill[0] >= 64 * LAYER_WEIGHTS and prefill[1] <= HEAD_WEIGHTS

        tokenizer = models.transformers_tokenizer(source.path)
        theirs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
        assert model.encode_chat(QUESTION) == theirs.input_ids
        assert "Paris" in "".join(token.text for token in model.chat(QUESTION, max_new_tokens=12))


@pytest.mark.slow
def test_w4a8_keeps_its_published_quality(run):
    def verify(*options):
        options = "--quant", "w4a8", "--device", "cpu", "--json", *options
        return json.loads(run("verify", models.SMOLLM2, *options).stdout)

    facts = verify()
    assert facts["mean_kl"] <= 0.07 and facts["top1_agreement"] >= 0.83
    assert facts["bytes_per_weight"] <= 0.72
    assert verify("--share-8bit", 0)["mean_kl"] > 0.07


@pytest.mark.parametrize("expected", [128], indirect=True)
def test_the_reference_matches_transformers(expected, source):
    ids, logits, _ = expected
    ours = reference_logits(source, ids[:64])
    assert models.relative_error(ours, logits[:64]) < 1e-4
