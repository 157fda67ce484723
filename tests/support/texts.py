"""Tokenizers of each kind, chat templates with the habits of published ones, and messages."""

import functools
import json
from pathlib import Path

from tokenizers import pre_tokenizers

from pumice.llm.text.tokenizer import Tokenizer
from pumice.store.settings import Settings
from pumice.store.small import Bundled

CONTROL = ["<s>", "</s>", "<|turn|>"]
KINDS = ["bytes", "prepend", "normalized", "first", "always", "stripping", "unigram"]

_START = "{% for m in messages %}<|turn|>{{ m.role }}\n"
_END = "</s>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
_TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}</s>{% endif %}"

# As Qwen3.5's: one system message, a user, arguments as an object, thinking in the last turns only.
THINKING = (
    _TOOLS
    + "{% set users = messages | selectattr('role', 'eq', 'user') | list %}"
    + "{{ raise_exception('No user') if not users }}"
    + _START
    + "{{ raise_exception('System first') if m.role == 'system' and not loop.first }}"
    + "{% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}"
    + "{% set thought = m.reasoning_content or ''.join(parts[:-1]).split('<think>')[-1] %}"
    + "{% if loop.last %}<think>\n{{ thought | trim }}\n</think>\n\n{% endif %}"
    + "{{ parts[-1] | trim }}{% else %}{{ m.content + '' }}{% endif %}"
    + "{% for c in m.tool_calls %}call {{ c.function.name }}"
    + "{% for key, value in c.function.arguments | items %} {{ key }}={{ value }}{% endfor %}"
    + "{% endfor %}"
    + _END
)
# As Llama 3's: one call a turn, with no text beside it.
ONE_CALL = (
    _TOOLS
    + _START
    + "{% if 'tool_calls' in m %}{{ raise_exception('One call') if m.tool_calls | length != 1 }}"
    + "{{ m.tool_calls[0].function | tojson }}{% else %}{{ m.content | trim }}{% endif %}"
    + _END
)
# As DeepSeek R1's: only the last system message, no thinking, and calls only beside a null content.
FORGETFUL = (
    "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
    "{% for m in messages if m.role != 'system' %}<|turn|>{{ m.role }}\n"
    "{% if m.content is none %}{% for c in m.tool_calls %}"
    "{{ c.function.name + c.function.arguments }}{% endfor %}"
    "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}" + _END
)
# As Mistral's: no system message, users and answers in turn, and ids of nine characters.
ALTERNATING = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('Alternate') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
    + _TOOLS
    + _START
    + "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}"
    + "{{ raise_exception('Nine') if c.id | length != 9 }}{% endfor %}"
    + _END
)
TEMPLATES = {
    "thinking": THINKING,
    "one call": ONE_CALL,
    "forgetful": FORGETFUL,
    "alternating": ALTERNATING,
}
TOOL = {"type": "function", "function": {"name": "find", "parameters": {"default": None}}}


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def said(text):
    return {"role": "assistant", "content": text}


def call(text=None, **arguments):
    return {"type": "function", "function": {"name": "find", "arguments": text or arguments}}


def calling(*calls, content=None):
    return {"role": "assistant", "content": content, "tool_calls": list(calls)}


def result(content):
    return {"role": "tool", "content": content}


@functools.cache
def tokenizer_of(kind, start="<s>"):
    """Byte-level BPE, or one of the ways in which SentencePiece's models have been converted."""
    control = [start, *CONTROL[1:]]
    flags = {"single_word": False, "normalized": kind == "normalized", "special": True}
    flags |= dict.fromkeys(["lstrip", "rstrip"], kind == "stripping")
    source = {"version": "1.0"}
    source["added_tokens"] = [{"id": id, "content": t} | flags for id, t in enumerate(control)]
    if kind == "bytes":
        pieces, merges = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa"], [["Ġ", "a"]]
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        source |= {"pre_tokenizer": level, "decoder": level}
        start_first = [{"SpecialToken": {"id": start, "type_id": 0}}]
        single = [*start_first, {"Sequence": {"id": "A", "type_id": 0}}]
        source["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {start: {"id": start, "ids": [0], "tokens": [start]}},
        }
    else:
        pieces = [f"<0x{byte:02X}>" for byte in range(256)] + [*"▁ab<s>", "▁a", "▁<", "s>"]
        merges = [["▁", "a"], ["▁", "<"], ["s", ">"]]
        source |= _spaces_as_words(kind)
    if kind == "unigram":
        model = {"type": "Unigram", "unk_id": 3, "vocab": [[p, -1.0] for p in control + pieces]}
    else:
        vocabulary = {piece: id for id, piece in enumerate(control + pieces)}
        model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    source["model"] = model | {"byte_fallback": kind != "bytes"}
    files = Bundled(Path(kind), {"tokenizer.json": json.dumps(source).encode()})
    return Tokenizer(files, Settings({"eos_token": "</s>"}, kind))


def _spaces_as_words(kind):
    def replacing(old, new):
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    steps = [replacing("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    source = {"decoder": {"type": "Sequence", "decoders": steps}}
    if kind in ("prepend", "normalized"):
        steps = [{"type": "Prepend", "prepend": "▁"}, replacing(" ", "▁")]
        return source | {"normalizer": {"type": "Sequence", "normalizers": steps}}
    scheme = "first" if kind == "first" else "always"
    space = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return source | {"pre_tokenizer": space}
