"""Published weights of other families than Llama's. Each is downloaded on first use."""

import json

import pytest
from support import models
from support.scripts import script

from pumice.llm import load
from pumice.llm.folder import open_folder
from pumice.llm.measure.quality import reference_logits

pytestmark = pytest.mark.slow

GRANITE4, MIXTURE = "ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.parametrize("name", [GRANITE4, MIXTURE, SMOLLM3])
def test_verify_and_a_sensible_answer(name, run):
    done = run("verify", name, "--device", "cpu", "--max-tokens", 128, "--json")
    quality = json.loads(done.stdout)
    with load(name, device="cpu") as model:
        options = {"temperature": 0, "template_variables": {"enable_thinking": False}}
        answer = "".join(token.text for token in model.chat(QUESTION, max_new_tokens=12, **options))
    print(quality, repr(answer))
    assert quality["mean_kl"] < 0.02 and quality["reference_perplexity"] < 60
    assert "Paris" in answer


@pytest.mark.parametrize("name", [GRANITE4, MIXTURE])
def test_the_reference_matches_transformers(name):
    folder = open_folder(name)
    ids = folder.tokenizer.encode("The capital of France is Paris, which lies on the river Seine.")
    expected = models.logits_of(models.transformers_model(folder.path), ids)
    assert models.relative_error(reference_logits(folder, ids), expected) < 1e-4


def test_a_token_of_the_mixture_streams_little_more_than_its_active_weights():
    streamed, active = script("benchmarks/experts.py").streamed_and_active(MIXTURE)
    print(streamed, active)
    assert active <= streamed <= 1.1 * active
