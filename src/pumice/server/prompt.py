"""Makes a chat request's prompt, and refuses options that the model's template would pass over."""

from dataclasses import replace
from typing import Any

from pumice.llm.folder import Folder
from pumice.llm.model import Model, chat_of
from pumice.llm.text.arrival import DroppedError
from pumice.llm.text.chat import Chat, Conversation
from pumice.llm.text.forgetting import remembered
from pumice.llm.text.messages import ConversationError, Message, read_messages
from pumice.llm.text.template import ChatTemplate
from pumice.server.errors import ApiError, invalid, unsupported
from pumice.server.request import ChatRequest


def make_prompt(request: ChatRequest, chat: Chat, context: int) -> Conversation:
    template = chat.template.chosen(bool(request.tools.shown))
    variables, start = _variables(request, template), begun_answer(request)
    messages = request.messages[:-1] if start else request.messages
    try:
        prompt = chat.conversation(messages, variables, context=context, spell_tools=True)
    except ConversationError as error:
        code = "unsupported_parameter" if isinstance(error, DroppedError) else None
        raise ApiError(400, str(error), param=error.part, code=code) from None
    _check_variables(request, template, prompt)
    if start:
        return chat.begun(prompt, start, context)
    # A template with no switch opens the thinking whatever it is told.
    return prompt.without_thinking() if variables.get("enable_thinking") is False else prompt


def fitted(request: ChatRequest, model: Model, folder: Folder) -> ChatRequest:
    """Without its oldest turns, if it allows that and the context is full."""
    context = model.context_length

    def count_tokens(messages: list[Any]) -> int:
        prompt = make_prompt(replace(request, messages=messages), chat_of(model), context)
        return len(folder.tokenizer.encode_rendered(prompt.text))

    if not request.forgets:
        return request
    longest = request.options["max_new_tokens"]
    return replace(request, messages=remembered(request.messages, count_tokens, context, longest))


def begun_answer(request: ChatRequest) -> Message | None:
    """The last message, if the answer is to go on from it.

    An answer that is held to a schema or must be a call starts afresh, as a turn of its own.
    """
    if request.continues is False:
        return None
    (last,) = read_messages(request.messages[-1:])
    is_words = last.role == "assistant" and isinstance(last.content, str) and not last.calls
    is_free = request.schema is None and not request.tools.must_call
    if is_words and is_free and len(request.messages) > 1:
        return last
    if request.continues:
        reason = "Only an assistant's text after a question can go on, and not under a constraint."
        raise invalid("continue_final_message", reason)
    return None


def _variables(request: ChatRequest, template: ChatTemplate) -> dict[str, Any]:
    variables: dict[str, Any] = {"tools": request.tools.shown}
    has_switch = template.reads("enable_thinking")
    if request.think is False or (request.think and has_switch):
        variables["enable_thinking"] = request.think
    if request.effort and template.reads("reasoning_effort") and (request.think or not has_switch):
        variables["reasoning_effort"] = request.effort
    return variables | request.variables


def _check_variables(request: ChatRequest, template: ChatTemplate, prompt: Conversation) -> None:
    for name in sorted(request.variables.keys() - {"enable_thinking"}):
        if not template.reads(name):
            advice = "This model's chat template has no such variable."
            raise unsupported(f"chat_template_kwargs.{name:.80}", advice)
    thinks = prompt.thinking == "open" or template.reads("enable_thinking")
    if request.variables.get("enable_thinking") and not thinks:
        advice = "This model's chat template can't turn thinking on."
        raise unsupported("chat_template_kwargs.enable_thinking", advice)
