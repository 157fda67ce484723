"""Bad requests get OpenAI's errors, and cost the next request nothing."""

import http.client
import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.serving import CHAT, COMPLETIONS, HELLO, Script, in_thread

from pumice.llm import load
from pumice.server.app import BODIES
from pumice.server.errors import ApiError
from pumice.server.fields import read_body
from pumice.server.uploads import MAX_BODY_BYTES

HUGE = "7" * 10**6
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def refusal(client, status, *request, **options):
    """Checks the error's shape, and that the next request succeeds."""
    got, body = client.send(*request, **options)
    assert got == status, body
    assert body["error"].keys() == {"message", "type", "param", "code"}
    assert client.chat().choices[0].message.content == "hi"
    return body["error"]


def with_call(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call]}]}


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b'{"messages": "caf\xe9"}',
        b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
        b'{"\\udc00": 1}',
        b'{"temperature": NaN}',
        b'{"temperature": 1e999}',
        b'{"metadata": ' + b"[" * 65 + b"]" * 65 + b"}",
        b"[" * 200_000,
    ],
    ids=lambda body: repr(body[:24]),
)
def test_malformed_bodies(body, client):
    assert refusal(client, 400, CHAT, body)["code"] == "invalid_json"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_may_come_from_a_file_that_windows_saved(encoding, client):
    text = json.dumps({"messages": HELLO}, indent=1).replace("\n", "\r\n")
    assert client.send(CHAT, text.encode(encoding))[0] == 200


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["hello"]}, "messages[0]"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "", "images": ["AAAA"]}]}, "messages[0]"),
        (with_call([1]), "messages[0].tool_calls[0].function.arguments"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 0.0}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"stream": "yes"}, "stream"),
        ({"stop": [1]}, "stop[0]"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"n": 129}, "n"),
        ({"logprobs": 0}, "logprobs"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"five": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"chat_template_kwargs": {"enable_thinking": 0}}, "chat_template_kwargs.enable_thinking"),
        ({"chat_template_kwargs": {"eos_token": ""}}, "chat_template_kwargs.eos_token"),
        ({"mirostat": 2}, "mirostat"),
    ],
)
def test_a_wrong_or_unsupported_option_is_named(options, param, client):
    error = refusal(client, 400, CHAT, {"messages": HELLO} | options)
    assert error["param"] == param and param in error["message"]


@pytest.mark.parametrize(
    "prompt", [None, 5, [], ["a", 5], ["a"] * 129, [1.5], [True], [-1], [9999], [2**70]]
)
def test_bad_prompts(prompt, client):
    assert refusal(client, 400, COMPLETIONS, {"prompt": prompt})["param"] == "prompt"


def test_options_that_ask_for_nothing_are_accepted(client):
    options = {
        **{"n": 1, "logprobs": False, "logit_bias": {}, "response_format": {"type": "text"}},
        **{"user": "ada", "metadata": {"a": "b"}, "store": False, "tools": [], "stop": ""},
        **{"presence_penalty": 0, "top_k": -1, "seed": -1, "audio": None, "max_tokens": None},
    }
    assert client.chat(extra_body=options).choices[0].message.content == "hi"


def test_a_whole_number_may_have_a_point(client):
    options = {"max_tokens": 1.0, "top_k": 40.0, "seed": 7.0}
    assert client.chat(extra_body=options).usage.completion_tokens == 1


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_gives_both_counts(stream, client):
    error = refusal(client, 400, COMPLETIONS, {"prompt": [5] * 1025, "stream": stream})
    assert error["code"] == "context_length_exceeded"
    assert "1025" in error["message"] and "1024" in error["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": HUGE}),
        (CHAT, {"messages": [{"role": "user", "content": HUGE}]}),
        (CHAT, {"messages": [{"role": "assistant", "content": HUGE}]}),
        (CHAT, {"messages": HELLO, "tools": [{"type": "function", "function": {"name": HUGE}}]}),
    ],
)
def test_a_huge_prompt_is_refused_by_its_start(path, body, client):
    error = refusal(client, 400, path, body)
    assert error["code"] == "context_length_exceeded"
    assert "tokens in its first 16384" in error["message"] and "1024" in error["message"]


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_body_is_refused_before_it_ends(chunked, client):
    size = MAX_BODY_BYTES + 1
    with client.connect() as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n")
        if chunked:
            connection.sendall(b"Transfer-Encoding: chunked\r\n\r\n%x\r\n" % size + b" " * size)
        else:
            connection.sendall(b"Content-Length: %d\r\n\r\n" % size)
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            assert response.status == 413
            assert "4 MiB" in json.loads(response.read())["error"]["message"]


def test_a_client_that_sends_all_of_an_oversized_body_sees_the_refusal(client):
    refusal(client, 413, CHAT, b" " * (4 * MAX_BODY_BYTES), headers={"Connection": "close"})
    assert client.send(CHAT, json.dumps({"messages": HELLO}).ljust(MAX_BODY_BYTES))[0] == 200


def test_routes(client):
    for path in ("/docs", "/redoc", "/openapi.json", "/v1/files", "/v1/models/other"):
        refusal(client, 404, path, method="GET")
    refusal(client, 405, CHAT, method="GET")
    assert [model.id for model in client.openai.models.list()] == ["org/tiny"]
    assert client.openai.models.retrieve("org/tiny").max_model_len == 1024


def test_the_key_guards_all_but_health(tiny_llama):
    with load(tiny_llama, device="cpu") as model:
        Script(model)
        with in_thread(model, api_key="key") as client:
            for value in ("", "Bearer", "Bearer ke", "Bearer keys", "Basic key", "Bearer é"):
                headers = {"Authorization": value} if value else {}
                error = refusal(client, 401, CHAT, {"messages": HELLO}, headers=headers)
                assert error["code"] == "invalid_api_key"
            with pytest.raises(openai.AuthenticationError):
                client.openai.with_options(api_key="other").models.list()
            assert client.health()["status"] == "ok"


NAMES = ["role", "content", "type", "text", "function", "name", "arguments", "tool_calls"]
NAMES += ["schema", "format", "tools", "mode", "output", "properties", "required", "strict"]
VALUES = st.recursive(
    st.sampled_from(
        [None, True, 0, -1, 1.5, 10**30, "", "user", "text", "function", "{}", "reasoning"]
    ),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=3)
    ),
    max_leaves=6,
)


FIELDS = [(path, name) for path, kind in BODIES.items() for name in kind.model_fields]
LEAST = {"messages": HELLO, "prompt": "a", "input": "a", "query": "a", "documents": ["a"]}


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.sampled_from(FIELDS), VALUES)
def test_any_value_is_read_or_refused(field, value):
    kind, name = BODIES[field[0]], field[1]
    body = {key: each for key, each in LEAST.items() if key in kind.model_fields}
    try:
        read_body(kind, json.dumps(body | {name: value}).encode()).reply()
    except ApiError as error:
        assert error.status == 400 and error.param.startswith(name)
