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
from pumice.llm.text.markers import END_THINK, THINK, USUAL_SPELLINGS
from pumice.store.settings import Settings
from pumice.store.small import Place, is_present, read_text

# The files in which transformers saves templates, with their names. A later file wins.
_FILES = {
    "chat_template.jinja": "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}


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
        self.text = text
        self.for_tools = self
        self._source = source

    def chosen(self, has_tools: bool) -> "ChatTemplate":
        """A model may have a second template, named "tool_use", for conversations with tools."""
        return self.for_tools if has_tools else self

    def reads(self, name: str) -> bool:
        """Whether its code names a variable or a field."""
        return name in self._names

    @property
    def can_think(self) -> bool:
        spelt = (name in self.text for name in (THINK, END_THINK, *USUAL_SPELLINGS))
        return any(spelt) or self.reads("enable_thinking")

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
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
        return environment.from_string(self.text, globals=helpers)

    @cached_property
    def _names(self) -> set[object]:
        try:
            tree = self._compiled.environment.parse(self.text)
        except jinja2.TemplateError:  # `render` reports it
            return set()
        return {
            *(node.name for node in tree.find_all(jinja2.nodes.Name)),
            *(node.attr for node in tree.find_all(jinja2.nodes.Getattr)),
            *(node.value for node in tree.find_all(jinja2.nodes.Const)),
        }


def read_template(folder: Place, settings: Settings) -> ChatTemplate | None:
    """Looks for .jinja files, then in tokenizer_config.json, then in chat_template.json."""
    paths = {name: folder / file for file, name in _FILES.items() if is_present(folder / file)}
    found = {name: ChatTemplate(read_text(path), str(path)) for name, path in paths.items()}
    if "default" not in found:
        if "chat_template" not in settings:
            settings = Settings.read(folder / "chat_template.json")
        found = _listed_templates(settings) | found
    template = found.get("default") or found.get("tool_use")
    if template:
        template.for_tools = found.get("tool_use", template)
    return template


def _listed_templates(settings: Settings) -> dict[str, ChatTemplate]:
    """The setting holds one template, or several with names, as a list or as an object."""
    listed = settings.values.get("chat_template") or {}
    if isinstance(listed, list):
        items = settings.items("chat_template", dict)
        listed = {str(item.get("name")): item.get("template") for item in items}
    elif not isinstance(listed, dict):
        listed = {"default": settings.word("chat_template")}
    named = Settings(listed, f"{settings.source}, chat_template")
    used = (name for name in _FILES.values() if name in named)
    return {name: ChatTemplate(named.word(name), settings.source) for name in used}


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    layout = {key: options[key] for key in ("indent", "separators", "sort_keys") if key in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _reject(message: str) -> NoReturn:
    raise _Rejection(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
