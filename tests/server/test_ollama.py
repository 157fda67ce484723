"""Ollama's routes through its own client."""

import json
import re

import ollama
import pytest
from support.serving import HELLO

from pumice.errors import DeviceError

SAID = '<think>Hm.</think>Wait.<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


def add(a: int) -> int:
    """Adds one."""
    return a + 1


def test_a_chat_thinks_calls_and_gets_its_result(client, script):
    script.say(SAID)
    plain = client.ollama.chat("any", HELLO, tools=[add])
    *lines, last = client.ollama.chat("any", HELLO, tools=[add], stream=True)
    calls = [call for line in lines for call in line.message.tool_calls or ()]
    assert plain.message.tool_calls == calls and dict(calls[0].function.arguments) == {"a": 1}
    assert plain.message.content == "".join(line.message.content for line in lines) == "Wait."
    assert plain.message.thinking == "".join(x.message.thinking or "" for x in lines) == "Hm."
    assert not any(line.done for line in lines)
    for end in (plain, last):
        assert (end.done, end.done_reason, end.model) == (True, "stop", "org/tiny")
        assert end.prompt_eval_count == len(script.prompts[-1])
        assert end.total_duration > end.prompt_eval_duration + end.eval_duration > 0
    result = {"role": "tool", "content": "2", "tool_name": "add"}
    client.ollama.chat("any", [*HELLO, plain.message, result, {"role": "user"}], think=False)
    assert script.prompt.endswith(
        "Wait.calls add a=1</s><|turn|>tool\n2</s><|turn|>user\n</s>"
        "<|turn|>assistant\n<think>\n\n</think>\n\n"
    )


def test_generate_uses_the_template_unless_raw_and_goes_on_from_its_context(client, script):
    first = client.ollama.generate("any", "Å?", system="Be brief.")
    *_, second = client.ollama.generate("any", "So?", context=first.context, stream=True)
    assert first.response == "hi" and len(second.context) > len(first.context)
    assert script.prompt == (
        "<|turn|>system\nBe brief.</s><|turn|>user\nÅ?</s><|turn|>assistant\nhi</s>"
        "<|turn|>user\nSo?</s><|turn|>assistant\n"
    )
    assert client.ollama.generate("any", "the", raw=True).context is None
    assert script.prompt == "<s>the"


def test_the_oldest_turns_go_if_the_context_is_full(client, script):
    messages, firsts = [{"role": "system", "content": "Stay."}], []
    for turn in range(24):
        messages.append({"role": "user", "content": f"[{turn}]" + "z" * 40})
        answer = client.ollama.chat("any", messages)
        kept = [int(number) for number in re.findall(r"user\n\[(\d+)", script.prompt)]
        assert script.prompt.startswith("<|turn|>system\nStay.") and answer.prompt_eval_count <= 768
        assert kept == list(range(kept[0], turn + 1)) and len(kept) > min(turn, 6)
        firsts.append(kept[0])
        messages.append(dict(answer.message))
    assert firsts == sorted(firsts) and 2 < len(set(firsts)) < 6
    too_long = [*messages, {"role": "user", "content": "z" * 2000}]
    for body in ({"messages": messages, "truncate": False}, {"messages": too_long}):
        status, refusal = client.send("/api/chat", body)
        assert status == 400 and "context holds 1024" in refusal["error"]


def test_options_and_odds(client, script):
    script.say("12345")
    cut = client.ollama.generate(
        "any", "a", options={"num_predict": 2}, logprobs=True, top_logprobs=3
    )
    assert (cut.response, cut.done_reason, cut.eval_count) == ("12", "length", 2)
    assert [(x.token, x.logprob, len(x.top_logprobs)) for x in cut.logprobs] == [
        (digit, pytest.approx(0), 3) for digit in "12"
    ]
    stopped = client.ollama.generate("any", "a", options={"num_predict": -1, "stop": ["4"]})
    assert (stopped.response, stopped.done_reason) == ("123", "stop")


def test_it_streams_by_default_and_an_error_is_the_last_line(client, script):
    def fail(kind):
        if kind == "decode":
            raise DeviceError("the job timed out")

    script.say("12")
    script.before = fail
    response = client.begin("/api/generate", {"prompt": "a"}).getresponse()
    assert response.getheader("content-type") == "application/x-ndjson"
    first, last = map(json.loads, response.read().splitlines())
    assert first["response"] == "1" and last == {"error": "the job timed out"}


def test_the_listings(client):
    (listed,), (loaded,) = client.ollama.list().models, client.ollama.ps().models
    assert listed.model == loaded.model == "org/tiny" and listed.digest == loaded.digest
    assert (listed.details.family, listed.details.quantization_level) == ("llama", "W8A8")
    shown = client.ollama.show("org/tiny:latest")
    assert shown.capabilities == ["completion", "tools", "thinking"] and "motto" in shown.template
    assert shown.modelinfo["llama.context_length"] == loaded.context_length == 1024
    assert all(
        map(str.isdecimal, client.send("/api/version", method="GET")[1]["version"].split("."))
    )
    with pytest.raises(ollama.ResponseError, match="pumice serve"):
        client.ollama.pull("org/other")


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"format": "yaml"}, "format"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"think": 1}, "think"),
        ({"options": {"temperature": "hot"}}, "options.temperature"),
        ({"images": ["AAAA"]}, "images"),
        ({"suffix": "end"}, "suffix"),
        ({"context": [1, 300]}, "context"),
    ],
)
def test_an_error_is_a_message_that_names_the_field(options, param, client):
    status, body = client.send("/api/generate", {"prompt": "a"} | options)
    assert status == 400 and body["error"].startswith(param)
