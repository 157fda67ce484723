"""/v1/responses through the official client, whose types check each object and event."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from pumice.errors import DeviceError

PATH = "/v1/responses"
TOOLS = [{"type": "function", "name": "now", "parameters": {"type": "object"}, "strict": False}]
SAID = '<think>Hm.</think>Wait.<tool_call>{"name": "now", "arguments": {"a": 1}}</tool_call>'


def summary(response):
    thought, message, call = response.output
    return thought.content[0].text, message.content[0].text, call.name, json.loads(call.arguments)


def test_plain_and_streamed_answers_and_their_way_back(client, script):
    script.say(SAID)
    options = {"model": "any", "input": "hello", "instructions": "Be brief.", "tools": TOOLS}
    plain = client.openai.responses.create(**options)
    with client.openai.responses.stream(**options) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    assert summary(plain) == summary(streamed) == ("Hm.", "Wait.", "now", {"a": 1})
    assert "".join(deltas) == "Wait." and plain.status == "completed"
    assert plain.usage.input_tokens == len(script.prompts[-1])

    question = {"role": "user", "content": [{"type": "input_text", "text": "hello"}]}
    result = {"type": "function_call_output", "call_id": plain.output[2].call_id, "output": "Noon"}
    client.openai.responses.create(**options | {"input": [question, *plain.output, result]})
    assert script.prompt.endswith(
        "<|turn|>system\nBe brief.</s><|turn|>user\nhello</s>"
        "<|turn|>assistant\nWait.calls now a=1</s><|turn|>tool\nNoon</s><|turn|>assistant\n"
    )


def test_every_object_fits_openais_types(client, script):
    script.say(SAID)
    body = {"input": "hello", "tools": TOOLS, "top_logprobs": 1}
    Response.model_validate(client.send(PATH, body)[1])
    lines = client.begin(PATH, body | {"stream": True}).getresponse().read().decode().splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines[1::3]]
    assert lines[::3] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["response"]["output"] == [] and events[-1]["type"] == "response.completed"
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)


def test_a_limit_leaves_it_incomplete_and_a_failure_raises(client, script):
    def fail(kind):
        if kind == "decode":
            raise DeviceError("the job timed out")

    script.say("123")
    cut = client.openai.responses.create(model="any", input="hello", max_output_tokens=2)
    assert (cut.output_text, cut.status) == ("12", "incomplete")
    assert cut.incomplete_details.reason == "max_output_tokens"
    script.before = fail
    with pytest.raises(openai.APIError, match="timed out"):
        list(client.openai.responses.create(model="any", input="hello", stream=True))


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
    ],
)
def test_state_and_hosted_tools_are_refused(options, param, client):
    status, body = client.send(PATH, {"input": "hello"} | options)
    assert (status, body["error"]["param"]) == (400, param)
