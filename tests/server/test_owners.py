"""One client learns nothing of another's prompt from the cache."""

import http.client
import json
from contextlib import closing, nullcontext

import pytest
from support import models
from support.serving import COMPLETIONS, PATIENCE, in_thread
from support.serving import served as row_of

from pumice.llm import load
from pumice.llm.engine.sequence import Sequence
from pumice.llm.model import engine_of
from pumice.server.writer import Writer

PROMPT = list(range(5, 25))


@pytest.fixture(scope="module")
def served(tiny_llama):
    """Asks, and gives the number of tokens that were reused."""

    def ask(address="127.0.0.1", headers=None, prompt=PROMPT, **fields):
        connection = http.client.HTTPConnection("127.0.0.1", client.port, PATIENCE, (address, 0))
        with closing(connection):
            body = json.dumps({"prompt": prompt, "max_tokens": 1} | fields)
            connection.request("POST", COMPLETIONS, body, headers or {})
            usage = json.load(connection.getresponse()).get("usage")
        return usage and usage["prompt_tokens_details"]["cached_tokens"]

    with load(tiny_llama, device="emulator") as model, in_thread(model, allowed=["*"]) as client:
        yield ask, engine_of(model)


@pytest.fixture
def cached(served):
    served[1].forget()
    return served[0]


@pytest.mark.parametrize(
    "other",
    [
        {"headers": {"Authorization": "Bearer other"}},
        {"headers": {"X-Forwarded-For": "10.0.0.2"}},
        {"headers": {"Origin": "http://localhost:3000"}},
        {"address": "127.0.0.2"},
        {"user": "other"},
        {"prompt_cache_key": "other"},
        {"safety_identifier": "other"},
    ],
    ids=str,
)
def test_only_the_same_owner_reuses_a_prompt(other, cached):
    cached()
    assert [cached(), cached(**other), cached(**other), cached()] == [19, 0, 19, 19]


def test_no_claim_stands_in_for_the_address(cached):
    cached(address="127.0.0.2", user="ada")
    assert cached(headers={"X-Forwarded-For": "127.0.0.2"}, user="ada") == 0


def test_a_refused_request_of_another_leaves_the_cache(cached):
    cached()
    assert [cached(user="other", prompt=[5] * 2000), cached()] == [None, 19]


def test_a_draft_models_cache_has_owners_too(tiny_llama):
    with load(tiny_llama, "f16", "cpu") as model, load(tiny_llama, "w8a8", "cpu") as small:
        row = row_of(model)
        row.open = lambda: nullcontext(Writer(model, small))
        with in_thread([row]) as client:
            for user in ("ada", "bo"):
                client.complete(PROMPT, max_tokens=4, user=user, extra_body={"ignore_eos": True})
        assert len({prefix.owner for prefix in engine_of(small).prefixes.kept}) == 2


def test_snapshots_and_what_was_read_ahead_have_an_owner_too(tmp_path, one_torch_thread):
    kinds = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    folder = models.save_tiny_model(tmp_path, "qwen3_5_text", linear_num_value_heads=2, **kinds)
    with load(folder, "f16", "emulator") as model:
        engine = engine_of(model)
        engine.read_ahead(PROMPT, "first", lambda *_: None)
        asked = [Sequence([*PROMPT, 7], 21, 1, owner=owner) for owner in ("second", "first")]
        for sequence in asked:
            engine.finish(sequence)
        assert [sequence.cached_tokens for sequence in asked] == [0, len(PROMPT)]
