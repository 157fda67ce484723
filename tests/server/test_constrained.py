"""Schemas and forced calls through the real clients. Unconstrained, the model writes noise."""

import json
from typing import Literal

import ollama
import openai
import pydantic
import pytest
from support.serving import CHAT, HELLO, in_thread, joined, whole

from pumice.llm import load
from pumice.llm.schemas import MAX_SCHEMA_BYTES


class Room(pydantic.BaseModel):
    name: Literal["hall", "attic"]


class Light(pydantic.BaseModel):
    room: Room
    on: bool


class Fan(pydantic.BaseModel):
    speed: Literal[1, 2, 3]


TOOLS = [openai.pydantic_function_tool(Light), openai.pydantic_function_tool(Fan)]
HOT = {"model": "any", "temperature": 1.2, "seed": 1}


@pytest.fixture(scope="module")
def noisy(tiny_llama):
    """Its template has no place for tools."""
    with load(tiny_llama, device="cpu") as model, in_thread(model) as client:
        yield client


def test_each_api_gives_json_that_fits(noisy):
    chat = noisy.openai.chat.completions.parse(messages=HELLO, response_format=Light, **HOT)
    assert isinstance(chat.choices[0].message.parsed, Light)
    response = noisy.openai.responses.parse(model="any", input="hello", text_format=Light)
    assert isinstance(response.output_parsed, Light)
    schema = Light.model_json_schema()
    Light.model_validate_json(noisy.ollama.chat("any", HELLO, format=schema).message.content)
    Light.model_validate_json(noisy.ollama.generate("any", "hello", format=schema).response)
    with pytest.raises(ValueError):
        json.loads(noisy.chat(max_tokens=40).choices[0].message.content)


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"Light", "Fan"}),
        ({"type": "function", "function": {"name": "Fan"}}, {"Fan"}),
        (
            {
                "type": "allowed_tools",
                "allowed_tools": {
                    "mode": "required",
                    "tools": [{"type": "function", "function": {"name": "Light"}}],
                },
            },
            {"Light"},
        ),
    ],
)
def test_a_forced_call_is_made_and_goes_back(choice, names, noisy):
    options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    answer = noisy.openai.chat.completions.parse(messages=HELLO, **options, **HOT)
    (call,) = answer.choices[0].message.tool_calls
    assert call.function.name == type(call.function.parsed_arguments).__name__ in names
    assert joined(noisy.chat(stream=True, temperature=1.2, seed=1, **options)) == whole(answer)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Done"}
    noisy.chat([*HELLO, answer.choices[0].message, result], max_tokens=1)


def test_a_strict_tool_leaves_the_choice_to_the_model(client, script):
    call = '<tool_call>\n{"name": "Fan", "arguments": {"speed": 2}}\n</tool_call>'
    bare = '{"name": "Fan", "arguments": {"speed": 7}}'
    for said, expected in [
        (f"<think>{bare}</think>Sure.\n{call}", ("Sure.", bare, [("Fan", {"speed": 2})])),
        (call.replace("2", "7"), ("", "", [("Fan", {"speed": 1})])),
        (bare, (bare, "", [])),
    ]:
        script.say(said)
        assert whole(client.chat(tools=TOOLS))[:3] == expected


def test_thinking_comes_before_the_json(client, script):
    said = 'Not {JSON.</think>\n\n{"speed": 3}'
    for start, effort in (("<think>", None), ("", "high")):
        script.say(start + said)
        options = {"messages": HELLO, "response_format": Fan, "reasoning_effort": effort}
        message = client.openai.chat.completions.parse(model="any", **options).choices[0].message
        assert (message.reasoning_content, message.parsed) == ("Not {JSON.", Fan(speed=3))


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {"type": "array", "uniqueItems": True}}},
        {"properties": {"a": {"$ref": "#/$defs/absent"}}},
        {"description": "x" * MAX_SCHEMA_BYTES},
    ],
)
def test_a_schema_that_cant_be_enforced_is_refused_without_the_model(schema, client, script):
    def tool(strict):
        function = {"name": "f", "parameters": schema, "strict": strict}
        return {"tools": [{"type": "function", "function": function}]}

    as_format = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    for options in (as_format, tool(True)):
        status, body = client.send(CHAT, {"messages": HELLO} | options)
        assert (status, body["error"]["code"]) == (400, "invalid_schema")
    with pytest.raises(ollama.ResponseError, match=r"format: .*400"):
        client.ollama.chat("any", HELLO, format=schema)
    assert not script.prompts


TURN_ON = {
    "type": "function",
    "function": {
        "name": "HassTurnOn",
        "description": "Turns on a device",
        "parameters": {
            "type": "object",
            "properties": {
                "name": {"type": "string", "nullable": True},
                "domain": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
            },
            "required": [],
        },
    },
}
PAST = {"index": 0, "id": None, "function": {"name": "HassTurnOn", "arguments": {"name": "a"}}}
SHORT = {"num_predict": 3}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        # Home Assistant's llama.cpp integration, at set-up and in a conversation
        (CHAT, {"max_tokens": 3}),
        (CHAT, {"max_tokens": 3, "top_p": 1.0, "temperature": 0.7, "user": "01J", "stream": False}),
        # Its Ollama integration
        ("/api/chat", {"keep_alive": "-1s", "think": False, "options": {"num_ctx": 8192} | SHORT}),
        # Open WebUI
        (CHAT, {"max_tokens": 3, "reasoning_effort": "medium", "logit_bias": {"5": 1}, "stop": []}),
        (
            "/api/chat",
            {
                "messages": [
                    *HELLO,
                    {"role": "assistant", "content": "", "tool_calls": [PAST]},
                    {"role": "tool", "content": "ok", "tool_call_id": "call_1"},
                ],
                "num_predict": 1000,
                "system": "Be brief.",
                "metadata": {"task": "title_generation"},
                "options": {"mirostat": 0, "tfs_z": 1.0, "use_mlock": False, "seed": 0} | SHORT,
            },
        ),
    ],
)
def test_what_home_assistant_and_open_webui_send(path, body, noisy):
    usual = {"model": "any", "messages": HELLO, "tools": [TURN_ON], "stream": False}
    status, answer = noisy.send(path, usual | body)
    assert status == 200, answer
