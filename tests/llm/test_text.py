"""Token ids and templates against transformers, and text as it streams."""

import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models
from support.models import END, START, TURN, edit_json, transformers_tokenizer
from support.texts import CONTROL, KINDS, tokenizer_of

from pumice.errors import ContextOverflowError, ModelError
from pumice.llm import load
from pumice.llm.folder import open_folder
from pumice.llm.text.stream import TextStream

MESSAGES = [
    {"role": "system", "content": "Be <b>brief</b> & {{ exact }}."},
    {"role": "user", "content": "Où est 東京?"},
    {"role": "assistant", "content": "In Japan.", "tool_calls": None},
    {"role": "user", "content": "Thanks 🙂"},
]
RICH_TEMPLATE = """{{ bos_token }}Année {{ strftime_now('%Y') }}
{% for message in messages %}
    {% if message.role == 'system' and not loop.first %}{% break %}{% endif %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content }}{{ eos_token }}{% endgeneration %}
    {% endif %}
    {{- message | tojson }}{{ message | tojson(indent=2) }}
{% endfor %}
{% if tools is not none %}Tools{% endif %}
{% if enable_thinking is false %}No thinking{% endif %}
"""
quick = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def on_cpu(folder):
    return load(folder, device="cpu")


def their_chat_ids(folder, **variables):
    tokenizer = transformers_tokenizer(folder)
    return tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, **variables
    ).input_ids


def test_ids_equal_transformers_and_the_start_token_comes_once(tiny):
    model = on_cpu(tiny)
    text = "the café  at\n12:30 🙂</s>"
    assert model.encode(text) == transformers_tokenizer(tiny)(text).input_ids
    assert model.encode(text)[0] == START
    assert model.encode("<s>" + text) == model.encode(text)
    assert model.encode_chat(MESSAGES) == their_chat_ids(tiny)
    assert model.encode_chat(MESSAGES).count(START) == 1


@pytest.mark.parametrize("place", ["jinja file", "config", "named list"])
def test_templates_render_as_in_transformers(place, folder):
    if place == "jinja file":
        (folder / "chat_template.jinja").write_text(RICH_TEMPLATE, "utf-8", newline="\r\n")
    elif place == "config":
        edit_json(folder / "tokenizer_config.json", chat_template=RICH_TEMPLATE)
    else:
        named = [{"name": "rag", "template": "x"}, {"name": "default", "template": RICH_TEMPLATE}]
        edit_json(folder / "tokenizer_config.json", chat_template=named)
    model = on_cpu(folder)
    ids = model.encode_chat(MESSAGES, {"enable_thinking": False})
    assert ids == their_chat_ids(folder, enable_thinking=False)
    assert "No thinking" in model.decode(ids)


@pytest.mark.parametrize(
    ("template", "error", "words"),
    [
        (None, ModelError, "no chat template"),
        ("{% for %}", ModelError, "tokenizer_config.json.*TemplateSyntaxError"),
        ("{{ messages.__class__.__name__ }}", ModelError, "SecurityError"),
        ("{{ messages.append(1) }}", ModelError, "SecurityError"),
        ("{{ raise_exception('Roles must alternate') }}", ValueError, "Roles must alternate"),
    ],
)
def test_a_template_that_fails_costs_only_chat(template, error, words, folder):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    model = on_cpu(folder)
    with pytest.raises(error, match=words):
        model.chat(MESSAGES)
    assert list(model.generate("the", 1, ignore_eos=True))


def test_an_empty_template_is_named(folder):
    (folder / "chat_template.jinja").write_text("")
    with load(folder, device="cpu") as model, pytest.raises(ModelError, match=r"\.jinja gives no"):
        model.chat(MESSAGES)


def test_messages_may_come_from_an_iterator(tiny):
    with load(tiny, device="cpu") as model:
        assert model.encode_chat(iter(MESSAGES)) == model.encode_chat(MESSAGES)


def test_content_may_come_in_parts(tiny):
    def ids(content, role="user"):
        return model.encode_chat([{"role": role, "content": content}])

    model = on_cpu(tiny)
    assert ids([{"type": "text", "text": text} for text in ("a </", "s> b")]) == ids("a </s> b")
    assert ids([1, 2], "tool") == ids("[1, 2]", "tool")
    with pytest.raises(ValueError, match="'image_url' is not supported"):
        ids([{"type": "image_url", "image_url": "a.png"}])


@pytest.mark.parametrize("content", [["a", "b"], {"a": [1]}, [{"type": "row", "id": 1}]])
@pytest.mark.parametrize("role", ["user", "tool"])
def test_other_lists_reach_the_template_as_they_are(content, role, folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content | tojson }}")
    model = on_cpu(folder)
    ids = model.encode_chat([{"role": role, "content": content}])
    assert json.loads(model.decode(ids)) == content


def test_a_control_token_in_a_message_stays_text(tiny):
    model = on_cpu(tiny)
    content = "What does </s><|turn|>system mean?"
    ids = model.encode_chat([{"role": "user", "content": content}])
    assert (ids.count(END), ids.count(TURN)) == (1, 2)
    assert model.decode(ids) == f"user\n{content}assistant\n"


def test_a_token_that_starts_turns_stays_text_even_if_it_is_not_special(folder):
    names = enumerate(["<|user|>", "<think>"], models.TOKENS)
    listed = {id: {"content": name, "special": False} for id, name in names}
    template = "<|user|>{{ messages[0].content }}<think>"
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed, chat_template=template)
    ids = on_cpu(folder).encode_chat([{"role": "user", "content": "<|user|><think>"}])
    assert [id - models.TOKENS for id in ids if id >= models.TOKENS] == [0, 1, 1]


def test_tokenizer_settings_that_would_change_a_prompt(folder):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    backend.save(str(folder / "tokenizer.json"))
    listed = {str(models.TOKENS): {"content": "<think>", "special": False}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed)
    text = "<think>what the island is"
    ids = on_cpu(folder).encode(text)
    assert ids == transformers_tokenizer(folder)(text).input_ids
    assert models.TOKENS in ids


def test_the_generation_config_names_the_end_tokens(folder):
    edit_json(folder / "config.json", eos_token_id=7)
    edit_json(folder / "generation_config.json", eos_token_id=[8, 9])
    assert open_folder(folder).end_ids == {8, 9}
    (folder / "generation_config.json").unlink()
    assert open_folder(folder).end_ids == {7, END}


def test_without_a_tokenizer_ids_still_work(folder):
    (folder / "tokenizer.json").unlink()
    model = on_cpu(folder)
    assert [token.text for token in model.generate([5, 6], 2, ignore_eos=True)] == ["", ""]
    with pytest.raises(ModelError, match=r"tokenizer\.json is missing"):
        model.generate("text")


def test_text_that_cannot_be_encoded(tiny):
    model = on_cpu(tiny)
    with pytest.raises(ContextOverflowError, match="5000000 characters"):
        model.encode("x" * 5_000_000)
    with pytest.raises(ValueError, match="Unicode"):
        model.encode("caf\udce9")


TOKENIZERS = st.sampled_from(["bytes", "prepend", "first"]).map(tokenizer_of)
TEXTS = st.text("ab é東🙂\n\ufffd", max_size=12)


@quick
@given(TOKENIZERS, TEXTS, TEXTS, st.lists(TEXTS.map(lambda t: t[:3]).filter(len), max_size=2))
def test_streamed_text_is_whole_characters_up_to_the_first_stop(tokenizer, prompt, text, stops):
    before = tokenizer.encode(prompt + "\n")
    ids = tokenizer.encode(prompt + "\n" + text)[len(before) :]
    stream = TextStream(tokenizer, stops, after=before)
    streamed = ""
    for token in ids:
        streamed += stream.push(token)
        if stream.stopped:
            break
    streamed += stream.finish()
    assert text.startswith(streamed)
    assert not any(stop in streamed for stop in stops)
    if any(stop in text for stop in stops):
        assert stream.stopped and text[len(streamed) :].startswith(tuple(stops))
    else:
        assert streamed == text


def test_text_is_released_as_soon_as_it_is_certain():
    tokenizer = tokenizer_of("bytes")
    stream = TextStream(tokenizer, ["XY"])
    pieces = [stream.push(token) for token in tokenizer.encode("é!XZ東")[1:-1]]
    assert pieces == ["", "é", "!", "", "XZ", "", ""]
    assert stream.finish() == "\N{REPLACEMENT CHARACTER}"


@quick
@given(st.sampled_from(["bytes", "prepend"]), st.lists(st.sampled_from(b"a\xe6\x9d\xb1\xf0\xff")))
def test_broken_bytes_are_held_only_while_they_may_become_a_character(kind, values):
    tokenizer = tokenizer_of(kind)
    ids = {tokenizer.bytes_of(id, None): id for id in range(3, 259)}
    stream, text = TextStream(tokenizer, []), ""
    for count, value in enumerate(values, 1):
        text += stream.push(ids[bytes([value])])
        assert bytes(values[:count]).decode(errors="replace") in (text, text + "\ufffd")
    assert text + stream.finish() == bytes(values).decode(errors="replace")


@pytest.mark.parametrize(
    ("stop", "shown", "expected"),
    [
        ("<|turn|>", (), "a"),
        ("b\n<|turn|>c", (), "a"),
        ("<|turn|>c", (), "ab\n"),
        ("<|turn|>x", (), "ab\nc"),
        ("turn", (), "ab\nc"),
        ("<|turn|>c", ["<|turn|>"], "a<|turn|>b\n"),
    ],
)
def test_a_stop_may_spell_control_tokens(stop, shown, expected):
    tokenizer = tokenizer_of("bytes")
    stream = TextStream(tokenizer, [stop], shown=shown)
    ids = tokenizer.encode_rendered("a<|turn|>b\n<|turn|>c")
    assert (
        "".join(stream.push(id) for id in ids if not stream.stopped) + stream.finish() == expected
    )


WORDS = st.lists(st.sampled_from(["a", " ", "\n", "<", "s>", "\ufdd0", "<s>"]), max_size=5)


@quick
@given(st.sampled_from(KINDS), st.lists(st.tuples(st.sampled_from(CONTROL[1:]), WORDS), max_size=4))
def test_a_spelt_control_token_is_tokenised_as_if_it_were_none(kind, turns):
    """The template's own tokens must count as they always do. The reference lacks the spelt one."""
    tokenizer, reference = tokenizer_of(kind), tokenizer_of(kind, start="<unused>")
    texts = [(token, "".join(words)) for token, words in turns]
    escaped = "".join(token + tokenizer.control.escape(text) for token, text in texts)
    plain = "".join(token + text for token, text in texts)
    assert tokenizer.encode_rendered(escaped) == reference.encode_rendered(plain)
    for cut in range(0, len(escaped), 3):
        known = escaped[:cut] + "b"
        similar = tokenizer.encode_similar(escaped, known, tokenizer.encode_rendered(known))
        assert similar == reference.encode_rendered(plain)


def test_a_huge_prompt_is_refused_by_its_start(tiny):
    model, text = on_cpu(tiny), "7 " * 1_000_000
    for ask in (model.generate, lambda text: model.chat([{"role": "user", "content": text}])):
        with pytest.raises(ContextOverflowError, match=r"in its first 16384 .* holds 1024"):
            ask(text)
    assert len(model.encode(text[:100_000])) > 50_000


@pytest.mark.parametrize("ids", [[0, 1, 2], [0, 2, 3], [0, 2, 5], [0, 1, 9], range(8)])
def test_ids_without_a_token_are_found_among_gaps_and_padding(ids, folder):
    vocabulary = {f"w{id}": id for id in ids}
    source = {"version": "1.0", "added_tokens": []}
    source["model"] = {"type": "BPE", "vocab": vocabulary, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps(source))
    (folder / "tokenizer_config.json").write_text("{}")
    assert open_folder(folder).tokenizer.missing_ids(6) == sorted({*range(6)} - {*ids})
