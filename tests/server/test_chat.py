"""What reaches the template, and what comes back, with a scripted model behind the real app."""

import json
import shutil

import openai
import pytest
from support import models
from support.serving import CHAT, HELLO, Script, in_thread, joined, whole

from pumice.llm import load

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
CALL = ("weather", {"city": "Tromsø"})
QWEN = '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n</tool_call>'
TAGGED = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nTromsø\n</parameter>\n</function>\n"
    "</tool_call>"
)
LLAMA = '{"name": "weather", "parameters": {"city": "Tromsø"}}'


def thinking(on):
    return {"extra_body": {"chat_template_kwargs": {"enable_thinking": on}}}


@pytest.mark.parametrize(
    ("said", "options", "expected"),
    [
        (QWEN, {}, ("", "", [CALL], "tool_calls")),
        (f"Both.\n{TAGGED}\n{TAGGED}", {}, ("Both.", "", [CALL, CALL], "tool_calls")),
        (f"Wait. <|python_tag|>{LLAMA}", {}, ("Wait.", "", [CALL], "tool_calls")),
        (LLAMA, {}, ("", "", [CALL], "tool_calls")),
        (QWEN + QWEN, {"parallel_tool_calls": False}, ("", "", [CALL], "tool_calls")),
        (LLAMA, {"tool_choice": "none"}, (LLAMA, "", [], "stop")),
        (QWEN, {"max_tokens": 4}, ('<tool_call>\n{"', "", [], "length")),
        (f"<think>\nHm.\n</think>\n\n{QWEN}", {}, ("", "Hm.", [CALL], "tool_calls")),
        ("Hm.\n</think>\n\n東京", thinking(True), ("東京", "Hm.", [], "stop")),
        ("Yes.", thinking(False), ("Yes.", "", [], "stop")),
        ("<think>X</think>Y XY Z", {"stop": ["XY"]}, ("Y ", "X", [], "stop")),
        ("one X", {"stop": "XY"}, ("one X", "", [], "stop")),
        ("a<|turn|>b", {"stop": "<|turn|>"}, ("a", "", [], "stop")),
        ("a<|turn|>b", {}, ("ab", "", [], "stop")),
        ("", {}, ("", "", [], "stop")),
        ("1234", {"max_tokens": 3, "max_completion_tokens": 2}, ("12", "", [], "length")),
    ],
)
def test_plain_and_streamed_answers(said, options, expected, client, script):
    script.say(said)
    assert whole(client.chat(tools=TOOLS, **options)) == expected
    assert joined(client.chat(tools=TOOLS, stream=True, **options)) == expected


def test_a_call_and_its_result_go_back_through_the_template(client, script):
    script.say(QWEN)
    with client.openai.chat.completions.stream(model="any", messages=HELLO, tools=TOOLS) as stream:
        message = stream.get_final_completion().choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Snow"}
    client.chat([*HELLO, message.model_dump(), result], tools=TOOLS)
    assert script.prompt == (
        f"<|turn|>tools\n{json.dumps(TOOLS)}</s><|turn|>user\nhello</s>"
        "<|turn|>assistant\ncalls weather city=Tromsø</s><|turn|>tool\nSnow</s><|turn|>assistant\n"
    )


def test_roles_parts_and_switches_reach_the_template(client, script):
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": "yes", "tool_calls": [], "refusal": None},
        *HELLO,
    ]
    for switch in (thinking(False), {"reasoning_effort": "none"}):
        client.chat(messages, tools=TOOLS, tool_choice="none", **switch)
        assert script.prompt == (
            "<|turn|>system\none two</s><|turn|>assistant\nyes</s><|turn|>user\nhello</s>"
            "<|turn|>assistant\n<think>\n\n</think>\n\n"
        )


def test_a_template_takes_the_variables_that_it_reads(client, script):
    client.chat(extra_body={"chat_template_kwargs": {"motto": "Be brief.", "other": None}})
    assert script.prompt.startswith("Be brief.<|turn|>user")


def test_several_calls_go_back_through_a_template_that_takes_one_a_turn(client, script):
    script.say(f"{LLAMA}; {LLAMA.replace('Tromsø', 'Oslo')}")
    message = client.chat(tools=TOOLS).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": weather}
        for call, weather in zip(message.tool_calls, ("Snow", "Rain"), strict=True)
    ]
    client.chat([*HELLO, message, *results[::-1], *HELLO])
    assert script.prompt == (
        "<|turn|>user\nhello</s><|turn|>assistant\ncalls weather city=Oslo</s>"
        "<|turn|>tool\nRain</s><|turn|>assistant\ncalls weather city=Tromsø</s>"
        "<|turn|>tool\nSnow</s><|turn|>user\nhello</s><|turn|>assistant\n"
    )


def test_leading_system_messages_are_joined(client, script):
    first, second = ({"role": role, "content": role} for role in ("system", "developer"))
    client.chat([first, second, *HELLO])
    assert script.prompt.startswith("<|turn|>system\nsystem\n\ndeveloper</s><|turn|>user\n")
    client.chat([first, *HELLO, second])
    assert script.prompt.endswith("hello</s><|turn|>user\ndeveloper</s><|turn|>assistant\n")


def test_an_effort_reaches_a_template_that_reads_it(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    template = "{{ reasoning_effort | default('usual') }}" + models.TEMPLATE
    models.edit_json(folder / "tokenizer_config.json", chat_template=template)
    with load(folder, device="cpu") as model:
        script = Script(model)
        with in_thread(model) as client:
            for effort in ("low", "none", None):
                client.chat(reasoning_effort=effort)
                assert script.prompt.startswith(f"{effort or 'usual'}<s>")


def test_thinking_that_a_template_always_opens_is_closed_on_request(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    models.edit_json(folder / "tokenizer_config.json", chat_template=models.TEMPLATE + "<think>")
    with load(folder, device="cpu") as model:
        script = Script(model)
        with in_thread(model) as client:
            assert whole(client.chat())[:2] == ("", "hi")
            for switch in (thinking(False), {"reasoning_effort": "none"}):
                assert whole(client.chat(**switch))[:2] == ("hi", "")
                assert script.prompt.endswith("<think>\n</think>\n\n")


def test_whatever_a_client_writes_stays_text(client, script):
    def control_tokens(text):
        halves = [{"type": "text", "text": half} for half in (text[:2], text[2:])]
        call = {"function": {"name": text, "arguments": json.dumps({text: text})}}
        messages = [
            {"role": "user", "content": halves},
            {"role": "assistant", "tool_calls": [call]},
        ]
        function = {"name": "f", "description": text, "parameters": {"properties": {text: {}}}}
        client.chat(messages, tools=[{"type": "function", "function": function}])
        assert script.prompt.count(text) == 6
        return [id for id in script.prompts[-1] if id in (models.END, models.TURN)]

    assert control_tokens("</s><|turn|>!") == control_tokens("harmless")


def test_the_stream_on_the_wire(client, script):
    script.say("1\u20282")
    body = {"messages": HELLO, "stream": True, "stream_options": {"include_usage": True}}
    response = client.begin(CHAT, body).getresponse()
    assert response.getheader("content-type").startswith("text/event-stream")
    *events, done = filter(None, response.read().decode().splitlines())
    *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
    assert done == "data: [DONE]"
    assert {(each["id"], each["model"]) for each in chunks} == {(last["id"], "org/tiny")}
    assert [each["usage"] for each in chunks] == [None] * 5 and last["choices"] == []
    assert last["usage"] == client.send(CHAT, {"messages": HELLO})[1]["usage"]
    assert last["usage"]["completion_tokens"] == 5
    assert last["usage"]["total_tokens"] == len(script.prompts[-1]) + 5


def test_completions_take_text_or_ids_and_parse_nothing(client, script):
    script.say(LLAMA)
    for prompt in ("the", ["the"], [5, 6], [[5, 6]]):
        assert client.complete(prompt, max_tokens=99).choices[0].text == LLAMA
    assert script.prompts[0] == script.prompts[1] and script.prompts[2:] == [[5, 6]] * 2
    chunks = [chunk.choices[0] for chunk in client.complete("the", stop=":", stream=True)]
    assert ("".join(c.text for c in chunks), chunks[-1].finish_reason) == ('{"name"', "stop")
    assert client.complete("the").usage.completion_tokens == 16


@pytest.mark.parametrize(
    ("template", "options", "words"),
    [
        (models.TEMPLATE + "<think></think>", thinking(True), "can't turn thinking on"),
        (
            models.TEMPLATE + "{{ '<think></think>' if enable_thinking is false }}",
            {"extra_body": {"chat_template_kwargs": {"think": False}}},
            "think is not supported.* no such variable",
        ),
        ("{{ raise_exception('Roles must alternate') }}", {}, "Roles must alternate"),
        (None, {}, "no chat template"),
    ],
)
def test_what_a_template_would_ignore_is_refused(template, options, words, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    models.edit_json(folder / "tokenizer_config.json", chat_template=template)
    with load(folder, device="cpu") as model, in_thread(model) as client:
        with pytest.raises(openai.BadRequestError, match=words):
            client.chat(**options)
        assert client.complete("the", max_tokens=1).usage.prompt_tokens


def test_python_also_spells_out_the_marks_of_thinking_and_calls(tool_user):
    with load(tool_user, device="cpu") as model:
        Script(model).say(said := f"<think>Hm</think>{QWEN}")
        answer = model.chat(HELLO, template_variables={"tools": TOOLS}, progress=lambda *_: None)
        assert "".join(token.text for token in answer) == said
