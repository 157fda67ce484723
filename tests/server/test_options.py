"""Several answers, odds, biases, prefill and llama.cpp's spellings."""

import json

import numpy as np
import pytest
from support import models
from support.serving import CHAT, COMPLETIONS, HELLO, in_thread, whole

from pumice.llm import load


@pytest.fixture(scope="module")
def real(tiny_llama):
    with load(tiny_llama, "f16", "cpu") as model, in_thread(model) as client:
        yield client, model


def texts(answer):
    assert [choice.index for choice in answer.choices] == list(range(len(answer.choices)))
    return [choice.text for choice in answer.choices]


def test_each_of_several_answers_is_what_it_would_be_alone(real):
    client, prompts, options = real[0], [[5], [6, 7]], {"max_tokens": 5, "temperature": 1}
    alone = [texts(client.complete(p, seed=s, **options))[0] for p in prompts for s in (3, 4, 5)]
    together = client.complete(prompts, n=3, seed=3, **options)
    assert texts(together) == alone and len(set(alone)) == 6
    assert (together.usage.prompt_tokens, together.usage.completion_tokens) == (3, 30)
    streamed = [""] * 6
    for chunk in client.complete(prompts, n=3, seed=3, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == alone


def test_a_bad_prompt_among_several_is_refused_before_any_token(real):
    status, body = real[0].send(COMPLETIONS, {"prompt": [[5]] * 9 + [[9999]], "stream": True})
    assert (status, body["error"]["param"]) == (400, "prompt")


def test_the_client_gathers_streamed_choices_and_their_odds(real):
    options = {"model": "any", "messages": HELLO, "n": 2, "temperature": 1, "seed": 1}
    options |= {"max_tokens": 6, "logprobs": True, "top_logprobs": 2}
    chats = real[0].openai.chat.completions
    with chats.stream(**options) as stream:
        list(stream)
        streamed = stream.current_completion_snapshot.choices
    for one, other in zip(chats.create(**options).choices, streamed, strict=True):
        assert one.message.content == other.message.content
        assert one.logprobs.content == other.logprobs.content
        spelt = b"".join(bytes(each.bytes) for each in one.logprobs.content)
        assert spelt.decode(errors="replace") == one.message.content


def test_odds_are_the_models_own_whatever_the_bias(real):
    client, model = real
    logits = model.logits([5, 6])[-1, : models.TOKENS].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum())
    (seven,) = model._folder.tokenizer.encode_rendered("7")
    choice = client.complete([5, 6], max_tokens=1, logprobs=2, logit_bias={seven: 100}).choices[0]
    assert choice.text == "7" and choice.logprobs.tokens == ["7"]
    assert choice.logprobs.token_logprobs == [pytest.approx(expected[seven], abs=0.02)]
    assert max(choice.logprobs.top_logprobs[0].values()) == pytest.approx(expected.max(), abs=0.02)
    assert expected[seven] < expected.max() - 1


def test_llama_cpps_spellings(real):
    def said(**options):
        status, body = real[0].send(COMPLETIONS, {"prompt": [5] * 1000} | options)
        assert status == 200, body
        return body["choices"][0]["text"], body["usage"]["completion_tokens"]

    assert said(max_tokens=-1, ignore_eos=True)[1] == 25 and said(n_predict=2)[1] == 2
    assert said(repeat_penalty=9) == said(repetition_penalty=9) != said()
    assert said(repeat_penalty=9, repeat_last_n=0, mirostat=0) == said()
    assert said(logit_bias=[[models.END, 100]]) == ("", 0)
    assert said(seed=-1, temperature=9) != said(seed=-1, temperature=9)
    assert json.loads(said(json_schema={"enum": [1, 2]})[0]) in (1, 2)


@pytest.mark.parametrize(
    ("start", "options", "ending", "expected"),
    [
        ({"content": "It is</s>"}, {}, "It is</s>", (" so</think>!", "")),
        ({"content": "It is"}, {"reasoning_effort": "low"}, "<think>\n\n</think>\n\nIt is", None),
        ({"content": "<think>\nWell,"}, {}, "<think>\nWell,", ("!", " so")),
        ({"content": "A", "reasoning_content": "Hm."}, {}, "<think>\nHm.\n</think>\n\nA", None),
    ],
)
def test_an_answer_goes_on_from_the_assistants_last_words(
    start, options, ending, expected, client, script
):
    script.say(" so</think>!")
    answer = client.chat([*HELLO, {"role": "assistant", **start}], **options)
    assert script.prompt == "<|turn|>user\nhello</s><|turn|>assistant\n" + ending
    assert script.prompts[-1].count(models.END) == 1
    assert expected in (None, whole(answer)[:2])


def test_under_a_schema_the_answer_is_a_new_turn(client, script):
    script.say("{}")
    body = {"messages": [*HELLO, {"role": "assistant", "content": "Yes"}]}
    body["response_format"] = {"type": "json_object"}
    assert client.send(CHAT, body)[0] == 200
    assert script.prompt.endswith("Yes</s><|turn|>assistant\n")
    status, answer = client.send(CHAT, body | {"continue_final_message": True})
    assert (status, answer["error"]["param"]) == (400, "continue_final_message")


def test_an_effort_turns_thinking_on_if_the_model_has_it(real, client, script):
    script.say("12</think>3")
    answer = client.chat(reasoning_effort="low")
    assert whole(answer)[:2] == ("3", "12")
    assert answer.usage.completion_tokens_details.reasoning_tokens == 2
    plain = whole(real[0].chat(max_tokens=3))
    assert whole(real[0].chat(max_tokens=3, reasoning_effort="low")) == plain
