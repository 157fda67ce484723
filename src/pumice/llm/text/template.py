"""Renders a model's chat template, in Jinja's sandbox, with the helpers that templates expect."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from pumice.errors import ModelError
from pumice.llm.files.settings import Settings
from pumice.llm.files.small import Place, is_present, read_text

Message = Mapping[str, Any]

# Parts that no model here can take. A template would write a mere placeholder for them.
_MEDIA = ("image", "image_url", "video", "video_url", "audio", "input_audio", "file")


class _Rejection(Exception):
    """The template itself refuses a conversation."""


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body)


class ChatTemplate:
    def __init__(self, text: str, source: str) -> None:
        self._text = text
        self._source = source

    def reads(self, name: str) -> bool:
        """Whether its code names a variable or a field. Ask only of a template that renders."""
        return name in self._names

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The conversation as the model expects it, up to where the assistant starts to speak."""
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        # A template is a program, so it can fail in any way.
        try:
            text = self._compiled.render({**defaults, **variables, "messages": messages})
        except _Rejection as error:
            raise ValueError(f"The model's chat template refuses these messages: {error}") from None
        except Exception as error:
            raise ModelError(
                f"The chat template in {self._source} failed ({type(error).__name__}: {error}). "
                "Check the messages and the template."
            ) from error
        if not text:
            raise ModelError(f"The chat template in {self._source} gives no text. Replace it.")
        return text

    @cached_property
    def _compiled(self) -> jinja2.Template:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationBlock, jinja2.ext.loopcontrols],
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _reject, "strftime_now": _strftime_now}
        return environment.from_string(self._text, globals=helpers)

    @cached_property
    def _names(self) -> set[object]:
        tree = self._compiled.environment.parse(self._text)
        return {
            *(node.name for node in tree.find_all(jinja2.nodes.Name)),
            *(node.attr for node in tree.find_all(jinja2.nodes.Getattr)),
            *(node.value for node in tree.find_all(jinja2.nodes.Const)),
        }


def plain_message(message: Message) -> Message:
    """Without fields that are None, and with content that came in parts as one text.

    Any other list is the template's to read, and a tool's result may be any list at all.
    """
    plain = {key: value for key, value in message.items() if value is not None}
    content = plain.get("content")
    if isinstance(content, list | tuple) and content:
        is_result = plain.get("role") in ("tool", "ipython")
        has_media = not is_result and any(_kind(part) in _MEDIA for part in content)
        if has_media or all(map(_is_text, content)):
            plain["content"] = join_parts(content)
    return plain


def join_parts(parts: Sequence[Any]) -> str:
    """The text of `[{"type": "text", "text": ...}]`, with nothing put between the parts."""
    for part in parts:
        if not _is_text(part):
            kind = _kind(part)
            raise ValueError(
                'Each part of a message must be like {"type": "text", "text": "Hi"}'
                + ("." if kind in (None, "text") else f": {kind!r:.40} is not supported.")
            )
    return "".join(part["text"] for part in parts)


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, Mapping) else None


def _is_text(part: Any) -> bool:
    return _kind(part) == "text" and isinstance(part.get("text"), str)


def read_template(folder: Place, settings: Settings) -> ChatTemplate | None:
    """Looks in chat_template.jinja, then tokenizer_config.json, then chat_template.json."""
    path = folder / "chat_template.jinja"
    if is_present(path):
        return ChatTemplate(read_text(path), str(path))
    if "chat_template" not in settings:
        path = folder / "chat_template.json"
        settings = Settings.read(path)
    if not settings.values.get("chat_template"):
        return None
    if not isinstance(settings.values["chat_template"], list):
        return ChatTemplate(settings.word("chat_template"), settings.source)
    for named in settings.items("chat_template", dict):
        if named.get("name") == "default":
            return ChatTemplate(Settings(named, settings.source).word("template"), settings.source)
    return None


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    layout = {key: options[key] for key in ("indent", "separators", "sort_keys") if key in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _reject(message: str) -> NoReturn:
    raise _Rejection(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
