"""Which form of call a template asks for, and what a template without tools is told of them."""

import pytest
from support import models
from support.texts import call, calling, result, system, tokenizer_of, user

from pumice.llm.text.calls import forms
from pumice.llm.text.chat import Chat
from pumice.llm.text.template import ChatTemplate

NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
AS_JSON = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds </s>."}}]
HISTORY = [user("Where?"), calling(call(what="keys"), content="Wait."), result("Here")]


def chat_of(template):
    return Chat(ChatTemplate(template, "test"), tokenizer_of("bytes"))


def with_tools(instructions, past_call):
    return chat_of(
        "{% if tools %}<|system|><tools>{{ tools | tojson }}</tools>" + instructions + "{% endif %}"
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for c in m.tool_calls %}" + past_call + "{% endfor %}<|end|>{% endfor %}"
    )


def prompt(chat, messages, tools=TOOLS):
    text = chat.conversation(messages, {"tools": tools}, spell_tools=True).text
    tokenizer = tokenizer_of("bytes")
    ends = tokenizer.encode_rendered(text).count(tokenizer.control.ids["</s>"])
    return tokenizer.control.unescape(text), ends


@pytest.mark.parametrize(
    ("instructions", "past_call", "form"),
    [
        ("You may call these.", "", forms.HERMES),
        ("Results come in <tool_response>.", "{{ c | tojson }}", forms.HERMES),
        ('Write <tool_call>\n{"name": <name>, "arguments": <x>}\n</tool_call>', "", forms.HERMES),
        ("<IMPORTANT>Call.</IMPORTANT>", f"<tool_call>{AS_JSON}</tool_call>", forms.HERMES),
        ("Write <function=f>\n<parameter=a>\n1\n</parameter>\n</function>", "", forms.QWEN_TAGS),
        ('Write <function name="f"><param name="a">1</param></function>', "", forms.MINICPM),
        ('Write {"name": function name, "parameters": dictionary}', "", forms.LLAMA),
        ("Write <JSON> alone.", AS_JSON, forms.LLAMA._replace(key="arguments")),
        ("", f"[TOOL_CALLS][{AS_JSON}]", forms.MISTRAL_LIST),
        ("", f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}", forms.MISTRAL_NAMED),
        ("Respond with <|tool_call|> followed by a JSON list.", "", forms.GRANITE),
    ],
)
def test_a_template_gives_its_form_away(instructions, past_call, form):
    assert with_tools(instructions, past_call).calling == (form, "variable", bool(past_call))


@pytest.mark.parametrize(
    ("instructions", "past_call"),
    [
        ('Write <invoke name="name"><arg name="key">value</arg></invoke>', ""),
        ("Write <tool_call>{name}<arg_key>{key}</arg_key></tool_call>", ""),
        ("Write [name(key=value)]", ""),
        ("", f"<tool_call>{NAME}\n{ARGUMENTS}</tool_call>"),
    ],
)
def test_a_form_that_is_not_read_is_never_shown_to_the_model(instructions, past_call):
    text, _ = prompt(with_tools(instructions, past_call), HISTORY)
    assert "Write" not in text and '<tool_call>\n{"name": "find", "arguments": {"what"' in text


def test_the_generic_prompt_has_the_tools_the_calls_and_the_results_as_text():
    text, ends = prompt(chat_of(models.TEMPLATE), [system("Be brief."), *HISTORY, result([1])])
    opening, turns = text.split("<|turn|>user\n", 1)
    assert "system\nBe brief.\n\n" in opening and '"description": "Finds </s>."' in opening
    assert turns == (
        'Where?</s><|turn|>assistant\nWait.\n\n<tool_call>\n{"name": "find", "arguments": '
        '{"what": "keys"}}\n</tool_call></s><|turn|>user\n<tool_response>\nHere\n</tool_response>\n'
        "<tool_response>\n[1]\n</tool_response></s><|turn|>assistant\n"
    )
    assert ends == 4
    assert '"what": "keys"' in prompt(chat_of(models.TEMPLATE), HISTORY, None)[0]


def test_a_template_that_takes_no_empty_answer_takes_a_user_after_a_result():
    """As Ministral 3's does."""
    chat = chat_of(
        "{% for m in messages %}{% if m.role == 'user' and loop.previtem and "
        "loop.previtem.role != 'assistant' or not (m.content or m.tool_calls) %}"
        "{{ raise_exception('No') }}{% endif %}<|{{ m.role }}|>{{ m.content }}"
        f"{{% for c in m.tool_calls %}}{AS_JSON}{{% endfor %}}{{% endfor %}}"
    )
    text, _ = prompt(chat, [*HISTORY, user("And?")], None)
    assert text.endswith("<|tool|>Here<|assistant|> <|user|>And?")


def test_granite_3_is_told_how_to_call_beside_a_system_message_too():
    chat = chat_of(
        "{% if tools and messages[0].role != 'system' %}<|tool_call|> followed by a JSON list"
        "{% endif %}{{ tools | tojson }}"
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    )
    for messages in ([user("Where?")], [system("Be brief."), user("Where?")]):
        text, _ = prompt(chat, messages)
        assert text.count("<|tool_call|> followed by") == text.count('"name": "find"') == 1
    assert "<|tool_call|>" not in prompt(chat, messages, None)[0]


def test_phi_gets_its_tools_in_the_system_message_and_its_calls_as_a_list():
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% if 'tools' in m %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}{% endfor %}"
    )
    assert prompt(chat_of(template), HISTORY) == (
        "<|system|>You are a helpful assistant with some tools."
        '<|tool|>[{"name": "find", "description": "Finds </s>."}]<|/tool|><|user|>Where?'
        '<|assistant|>Wait.\n\n<|tool_call|>[{"name": "find", "arguments": {"what": "keys"}}]'
        "<|/tool_call|><|tool|>Here",
        0,
    )
