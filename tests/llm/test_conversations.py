"""All of a conversation reaches the prompt, or is refused by name."""

import json
import re

import pytest
from support import models
from support.texts import (
    ALTERNATING,
    FORGETFUL,
    KINDS,
    ONE_CALL,
    TEMPLATES,
    THINKING,
    TOOL,
    call,
    calling,
    result,
    said,
    system,
    tokenizer_of,
    user,
)

from pumice.errors import ContextOverflowError
from pumice.llm import load
from pumice.llm.text.chat import Chat
from pumice.llm.text.template import ChatTemplate

HISTORIES = {
    "a later system message": [system("W1"), user("W2"), said("W3"), system("W4"), user("W5")],
    "no user": [system("W1")],
    "a greeting": [system("W1"), said("W2"), user("W3")],
    "each speaks twice": [user("W1"), user("W2"), said("W3"), said("W4"), user("W5")],
    "two calls": [
        *(user("W1"), calling(call(a="W3"), call('{"a": "W4"}'), content="W2")),
        *(result("W5"), result({"found": "W6"}), user("W7")),
    ],
    "arguments cut off": [user("W1"), calling(call('{"a": "W2')), result("W3")],
}


def chat_with(template):
    return Chat(ChatTemplate(template, "test"), tokenizer_of("bytes"))


def prompt(template, messages, **variables):
    """With a line for each turn."""
    text = chat_with(template).conversation(messages, variables).text
    return [turn.replace("\n", ": ", 1) for turn in re.split(r"(?:</s>)?<\|turn\|>", text)[1:-1]]


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
@pytest.mark.parametrize("messages", HISTORIES.values(), ids=HISTORIES)
def test_what_openai_allows_arrives_once(messages, template):
    text = chat_with(template).conversation(messages).text
    assert sorted(re.findall(r"W\d", text)) == sorted(re.findall(r"W\d", json.dumps(messages)))
    assert "{'" not in text


def test_how_histories_are_fitted():
    later, two_calls = HISTORIES["a later system message"], HISTORIES["two calls"]
    assert prompt(models.TEMPLATE, later)[3:] == ["system: W4", "user: W5"]
    assert prompt(THINKING, later)[3:] == ["user: W4", "user: W5"]
    assert prompt(ALTERNATING, later) == ["user: W1\n\nW2", "assistant: W3", "user: W4\n\nW5"]
    assert prompt(FORGETFUL, two_calls)[1:3] == [
        "assistant: W2",
        'assistant: find{"a": "W3"}find{"a": "W4"}',
    ]
    assert prompt(ONE_CALL, two_calls)[1:6] == [
        "assistant: W2",
        'assistant: {"name": "find", "arguments": {"a": "W3"}}',
        "tool: W5",
        'assistant: {"name": "find", "arguments": {"a": "W4"}}',
        'tool: {"found": "W6"}',
    ]


def test_a_tool_needs_only_its_name():
    template = (
        "{% for t in tools %}<|turn|>{{ t.function.name + t.function.description }}{% endfor %}"
    )
    assert prompt(template + models.TEMPLATE, [user("Hi")], tools=[TOOL])[0] == "find"


@pytest.mark.parametrize(
    ("template", "messages", "variables", "words"),
    [
        (models.TEMPLATE, [{"role": "user", "text": "Hi"}], {}, r'\[0\]: It has no "content"'),
        (models.TEMPLATE, [{"role": "assistant", "value": "Hi"}], {}, 'no "content"'),
        (models.TEMPLATE, [user([{"text": "Hi"}, {"type": "pdf"}])], {}, "Each part must be"),
        (models.TEMPLATE, [user(["Hi"])], {}, "content that isn't text"),
        (models.TEMPLATE, [user("find"), calling(call())], {}, r"\[1\].tool_calls: .* for calls"),
        (models.TEMPLATE + "{{ tools | length }}", [user("find")], {"tools": [TOOL]}, "for tools"),
        (models.TEMPLATE, [user("Hi")], {"documents": [{"text": "Hi"}]}, "for documents"),
        (ONE_CALL.replace("| tojson", ".name"), [calling(call(a=1))], {}, "a call's arguments"),
        ("{{ messages[-1].content }}", [user("Hi"), said("Hi"), user("Hi")], {}, r"\[0\]: .* user"),
        ("{{ messages[0].content[:40] }}", [user("Hi " * 20)], {}, "this user message"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(template, messages, variables, words):
    with pytest.raises(ValueError, match=words):
        prompt(template, messages, **variables)


@pytest.mark.parametrize("template", [THINKING, FORGETFUL])
def test_a_template_may_drop_past_thinking(template):
    past = [said("<think>Hm</think>A"), user("Q"), said("A") | {"reasoning_content": "Hm"}]
    assert prompt(template, [user("Q"), *past, user("Q")])[1::2] == ["assistant: A"] * 2


def test_a_template_gets_the_extra_fields_that_it_reads():
    message = user("Hi") | {"mood": "glad", "index": 0}
    text = chat_with("{{ messages[0].mood }}{{ messages | tojson }}").conversation([message]).text
    assert text == 'glad[{"role": "user", "content": "Hi", "mood": "glad"}]'


@pytest.mark.parametrize("form", ["", " | tojson", " | tojson(ensure_ascii=true)"])
@pytest.mark.parametrize("name", ["tools", "documents", "motto"])
def test_control_tokens_in_any_variable_stay_text(name, form):
    tokenizer, value = tokenizer_of("bytes"), [{"</s>": "<|turn|>"}]
    chat = chat_with(f"{{{{ {name}{form} }}}}{{{{ messages[0].content + eos_token }}}}")
    ids = tokenizer.encode_rendered(chat.conversation([user("Hi")], {name: value}).text)
    assert [id for id in ids if id < 3] == [models.END]
    assert tokenizer.decode(ids) == (json.dumps(value) if form else repr(value)) + "Hi"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cut", range(1, len("<|turn|>")))
def test_a_control_token_that_two_fields_spell_together_stays_text(kind, cut):
    tokenizer, spelt = tokenizer_of(kind), "a <|turn|> b"
    template = "{% for m in messages %}{{ m.content | trim }}{% endfor %} </s>"
    chat = Chat(ChatTemplate(template, "test"), tokenizer)

    def ids(*texts):
        return tokenizer.encode_rendered(chat.conversation(list(map(user, texts))).text)

    found = ids(spelt[: 2 + cut] + "\n", spelt[2 + cut :])
    assert found == ids(spelt) and [id for id in found if id < 3] == [models.END]


def test_a_clients_own_notes_on_a_message_do_not_end_the_chat():
    notes = {"reasoning": {"duration": 2}, "provider_specific_fields": {"refusal": None}}
    history = [user("Q"), said("A") | notes, user("Q"), said(None) | notes, user("Q")]
    assert prompt(THINKING, history)[1::2] == ["assistant: A", "assistant: "]


def test_more_messages_than_tokens_are_refused_before_the_template_runs():
    with pytest.raises(ContextOverflowError, match=r"100 messages.* 99 tokens"):
        chat_with("{{ 1 / 0 }}").conversation([user("Q")] * 100, context=99)


def test_a_function_may_have_returned_nothing():
    history = [user("Q"), calling(call()), {"role": "function", "name": "find", "content": None}]
    assert prompt(THINKING, history)[-1] == "tool: "


@pytest.mark.parametrize("layout", ["files", "list", "object"])
def test_the_template_is_chosen_as_in_transformers(layout, folder):
    named = {"default": models.TEMPLATE, "tool_use": ONE_CALL, "rag": "x"}
    listed = [{"name": name, "template": text} for name, text in named.items()]
    models.edit_json(
        folder / "tokenizer_config.json", chat_template=named if layout == "object" else listed
    )
    theirs = models.transformers_tokenizer(folder)
    if layout == "files":
        theirs.save_pretrained(folder)
        assert (folder / "additional_chat_templates" / "tool_use.jinja").exists()
    with load(folder, device="cpu") as model:
        for tools in (None, [TOOL]):
            expected = theirs.apply_chat_template([user("Hi")], tools, add_generation_prompt=True)
            assert model.encode_chat([user("Hi")], {"tools": tools}) == expected.input_ids


CALLS = "{{ m.tool_calls | tojson if m.tool_calls else m.content }}"


@pytest.mark.parametrize(
    ("turn", "ids", "stops"),
    [
        ("{{ m.content }}\n<|turn|>\n", {models.TURN}, ()),
        ("<|turn|>{{ m.content }}\n", {models.TURN}, ()),
        ("<s>{{ m.content }}<|turn|>{{ '<s>' if loop.last }}", {models.TURN}, ()),
        ("<s>{{ m.content }}{{ '<|turn|>' if loop.last }}", {models.TURN}, ()),
        ("{{ m.reasoning_content }}<s>{{ m.content }}<s><|turn|>", {models.TURN}, ()),
        (f"{CALLS}{{{{ '<|turn|>' if m.tool_calls else '</s>' }}}}", {models.TURN}, ()),
        (f"{CALLS}{{{{ '<|turn|>' if m.tool_calls }}}}</s>", set(), ()),
        ("{{ m.content }}<|im_end|>\n", set(), ("<|im_end|>",)),
        ("{{ m.content }}.\n", set(), ()),
    ],
)
def test_what_ends_a_turn_is_found(turn, ids, stops):
    ends = chat_with("{% for m in messages %}" + turn + "{% endfor %}").ends
    assert ends == (ids | {models.END}, stops)
