"""The one way from a conversation to a prompt, for `Model.chat`, the server and fine-tuning."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

from pumice.errors import ContextOverflowError, ModelError
from pumice.llm.text import fitting
from pumice.llm.text.arrival import DroppedError, check_arrival
from pumice.llm.text.calls.forms import Calling, find_calling
from pumice.llm.text.calls.grammar import Thinking
from pumice.llm.text.calls.prompting import spelt_out
from pumice.llm.text.endings import Ends, find_ends
from pumice.llm.text.fitting import Fit
from pumice.llm.text.markers import END_THINK, THINK, USUAL_SPELLINGS, markers
from pumice.llm.text.messages import (
    REASONING,
    STANDARD_FIELDS,
    Call,
    Message,
    read_messages,
    read_tools,
)
from pumice.llm.text.template import ChatTemplate
from pumice.llm.text.tokenizer import Tokenizer

# A template that strips thinking doesn't recognise this. No valid text has a lone surrogate.
_HIDDEN_END_THINK = "\udfff" + END_THINK[1:]
_ENDS_IN_THINKING = re.compile(rf"{THINK}\s*(?P<closed>{END_THINK}\s*)?\Z")
_TAIL = 200


class Conversation(NamedTuple):
    """Messages that the template renders whole, with the user's control tokens escaped."""

    messages: list[Message]
    variables: dict[str, Any]
    text: str
    """The prompt, up to where the assistant starts to speak."""
    has_tools: bool = False
    thinking: Literal["open", "closed"] | None = None
    """Whether the prompt ends inside the model's thinking, or behind it."""
    is_begun: bool = False
    """Whether the prompt ends in the first words of the answer."""

    def without_thinking(self) -> "Conversation":
        """Closes the thinking, if the prompt has opened it."""
        if self.thinking != "open":
            return self
        return self._replace(text=f"{self.text}\n{END_THINK}\n\n", thinking="closed")

    @property
    def shown(self) -> tuple[str, ...]:
        """The control tokens that the answer's text spells out."""
        return markers(self.has_tools)


class Chat:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template = template
        self._tokenizer = tokenizer
        self._fits: dict[bool, list[Fit]] = {}

    def conversation(
        self,
        messages: Iterable[Any],
        variables: Mapping[str, Any] | None = None,
        *,
        context: int | None = None,
        learnt: Callable[[int], bool] = lambda place: False,
        spell_tools: bool = False,
    ) -> Conversation:
        """Reads messages, fits them to the template, and refuses what that would still drop.

        A prompt that is far longer than `context` tokens is refused early.
        `learnt` says of a message's index whether it is an answer for the model to learn.
        With `spell_tools`, tools and calls that the template has no place for become plain text.
        """
        if context is not None and isinstance(messages, list | tuple) and len(messages) > context:
            raise ContextOverflowError(
                f"The conversation has {len(messages)} messages, but the model's context holds "
                f"{context} tokens. Shorten it."
            )
        variables = self._variables(variables or {})
        is_offering = bool(variables["tools"])
        template = self.template.chosen(is_offering)
        given = fitting.one_system_message(
            [self._escaped(m, template, learnt(m.place)) for m in read_messages(messages)]
        )
        if spell_tools and (is_offering or any(message.calls for message in given)):
            given, variables["tools"] = spelt_out(given, variables["tools"], self.calling)
        has_tools = bool(variables["tools"])

        def whole(messages: list[Message], variables: dict[str, Any]) -> Conversation:
            text = self.render(messages, variables)
            if context is not None:
                self._tokenizer.check_length(text, context)
            check_arrival(self.render, messages, variables)
            prompt = Conversation(messages, variables, text, is_offering)
            if tail := _ENDS_IN_THINKING.search(text[-_TAIL:]):
                return prompt._replace(thinking="closed" if tail["closed"] else "open")
            return prompt

        # What the template takes as it is gets the very text that transformers gives.
        try:
            return whole(given, variables)
        except ContextOverflowError:
            raise
        except (ValueError, ModelError):
            changed = fitting.fitted(given, self._needed_fits(has_tools))
            bare = [{"type": "function", "function": {"name": "find"}}]
            if has_tools and not self._takes([Message("user", "Hi")], bare):
                variables["tools"] = list(map(fitting.with_optional_fields, variables["tools"]))
            elif changed == given:
                raise
        return whole(changed, variables)

    def begun(self, prompt: Conversation, start: Message, context: int) -> Conversation:
        """The prompt with the first words of its answer, which may be those of its thinking."""
        thought, words = start.reasoning, start.content
        if words.lstrip().startswith(THINK):
            thought, closed, words = words.lstrip().removeprefix(THINK).partition(END_THINK)
            is_open, words = not closed, words.lstrip()
        else:
            is_open = not words
        if thought is not None and prompt.thinking != "closed":
            opening = "" if prompt.thinking else f"{THINK}\n"
            text = (
                prompt.text
                + opening
                + self._escape(thought.lstrip() if is_open else thought.strip())
            )
            prompt = prompt._replace(text=text, thinking="open", is_begun=bool(thought.strip()))
        if words or not is_open:
            prompt = prompt.without_thinking()
            prompt = prompt._replace(text=prompt.text + self._escape(words), is_begun=bool(words))
        self._tokenizer.check_length(prompt.text, context)
        return prompt

    def thinking_after(self, prompt: Conversation) -> Thinking:
        """Whether the answer to a prompt may start with thinking."""
        if prompt.thinking == "open":
            return "open"
        if prompt.is_begun:
            return "past"
        is_off = prompt.thinking or prompt.variables.get("enable_thinking") is False
        return "possible" if self.template.can_think and not is_off else "off"

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The text of a `Conversation`'s messages, or of some of them, for `encode_rendered`."""
        template = self.template.chosen(bool(variables.get("tools")))
        text = template.render([message.for_template for message in messages], variables)
        return self._tokenizer.control.unquote(text).replace(_HIDDEN_END_THINK, END_THINK)

    def render_turn(self, messages: list[Message], variables: Mapping[str, Any]) -> tuple[str, str]:
        """The prompt of the last message, which is an answer to learn, and the text up to its end.

        All of the answer is in that text. If the template drops its thinking, or has no field for
        that, the thinking is written at the start of its content, where a model writes it.
        """
        *before, answer = messages
        if not any(message.role == "user" for message in before):
            # A greeting answers no question, and some templates insist on one.
            with suppress(ValueError, ModelError):
                if before:
                    return self._turn(before, answer, variables)
            before.insert(1 if before and before[0].role == "system" else 0, Message("user"))
        return self._turn(before, answer, variables)

    def _turn(
        self, before: list[Message], answer: Message, variables: Mapping[str, Any]
    ) -> tuple[str, str]:
        prompt = self.render(before, variables)
        messages, variables = [*before, answer], {**variables, "add_generation_prompt": False}
        try:
            check_arrival(self.render, messages, variables, learn=True)
        except DroppedError:
            if not isinstance(answer.content, str):
                raise
            thinking = f"{THINK}\n{answer.reasoning}\n{END_THINK}\n\n" if answer.reasoning else ""
            content = (thinking + answer.content).replace(END_THINK, _HIDDEN_END_THINK)
            messages = [*before, replace(answer, content=content, reasoning=None)]
            check_arrival(self.render, messages, variables, learn=True)
        answered = self.render(messages, variables)
        if not answered.startswith(prompt):
            answered = _behind_prompt(answered, prompt, self.render(before, variables))
        return prompt, _behind_thinking(answered, prompt)

    @cached_property
    def calling(self) -> Calling:
        """How this model is offered tools, and how it calls them."""

        def render(messages: list[Any], tools: list[Any] | None) -> str:
            with suppress(ValueError, ModelError):
                variables = {"tools": tools, "add_generation_prompt": False}
                return self.conversation(messages, variables).text
            return ""

        return find_calling(render)

    @cached_property
    def ends(self) -> Ends:
        """The tokenizer's end token, and whatever the template writes to end an answer."""
        variables = (
            self._variables({"tools": tools, "add_generation_prompt": False})
            for tools in (None, [fitting.SAMPLE_TOOL])
        )
        renders = [partial(self.render, variables=each) for each in variables]
        return find_ends(renders, self._tokenizer)

    def _needed_fits(self, has_tools: bool) -> list[Fit]:
        if has_tools not in self._fits:
            tools = [fitting.SAMPLE_TOOL] if has_tools else None
            self._fits[has_tools] = fitting.needed_fits(partial(self._takes, tools=tools))
        return self._fits[has_tools]

    def _takes(self, sample: list[Message], tools: list[Any] | None) -> bool:
        """Whether the template renders these messages whole, whatever becomes of the tools."""
        variables = self._variables({"tools": tools})
        try:
            self.render(sample, variables)
            check_arrival(lambda marked, _: self.render(marked, variables), sample, {})
        except (ValueError, ModelError):
            return False
        return True

    def _variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        given = {**given, "tools": read_tools(given.get("tools"))}
        # A variable such as `bos_token` is there to spell a control token.
        escaped = {k: v if k.endswith("_token") else self._escape(v) for k, v in given.items()}
        return self._tokenizer.named_tokens | escaped

    def _escaped(self, message: Message, template: ChatTemplate, is_learnt: bool) -> Message:
        """Clients add fields of their own to a message. The template gets those that it reads."""
        escape = self._escape
        fields = {
            name: value
            for name, value in message.fields.items()
            if name in STANDARD_FIELDS or (template.reads(name) and name not in REASONING)
        }
        return Message(
            escape(message.role),
            self._with_own_thinking(message.role, escape(message.content)),
            tuple(Call(escape(c.name), escape(c.arguments), escape(c.id)) for c in message.calls),
            escape(message.reasoning),
            escape(fields),
            message.place,
            is_learnt,
        )

    def _with_own_thinking(self, role: str, content: Any) -> Any:
        """An answer that comes back gets the tokens for thinking that the model wrote."""
        if role == "assistant" and isinstance(content, str) and content.startswith(THINK):
            for own, usual in USUAL_SPELLINGS.items():
                if own in self._tokenizer.control.ids:
                    content = content.replace(usual, own, 1)
        return content

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.control.escape(value)
        if hasattr(value, "model_dump"):
            value = value.model_dump()
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return list(map(self._escape, value))
        return value


def _behind_prompt(answered: str, prompt: str, unasked: str) -> str:
    """Some templates write a turn differently once another follows, but a model sees the prompt.

    `unasked` is the prompt without the header that asks the assistant to speak. The answer starts
    where `answered` has the first line of that header.
    """
    start = len(os.path.commonprefix([prompt, unasked]))  # noqa: RUF071
    opening = prompt[start:].lstrip().partition("\n")[0]
    if not opening or answered.startswith(prompt[:start]):
        return answered
    earlier = prompt.count(opening) - 1
    pieces = answered.split(opening, earlier + 1)
    if len(pieces) != earlier + 2:
        return answered
    return prompt[: prompt.rindex(opening)] + opening + pieces[-1]


def _behind_thinking(answered: str, prompt: str) -> str:
    """A prompt may open the thinking, or hold an empty one, where a written answer has none.

    The answer must follow the whole prompt, and close what that has opened. Otherwise the tuned
    model would give its answer inside its thinking.
    """
    tail = _ENDS_IN_THINKING.search(prompt)
    if not tail or answered.startswith(prompt) or not answered.startswith(prompt[: tail.start()]):
        return answered
    said = answered[tail.start() :]
    if END_THINK not in said:
        return prompt + ("" if tail["closed"] else f"{END_THINK}\n\n") + said
    return answered if tail["closed"] else prompt + said.removeprefix(THINK).lstrip()
