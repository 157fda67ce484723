"""Makes a chat request's prompt, and refuses options that the model's template would pass over."""

from typing import Any

from pumice.llm.text.arrival import DroppedError
from pumice.llm.text.chat import Chat, Conversation
from pumice.llm.text.markers import THINK
from pumice.llm.text.messages import ConversationError
from pumice.llm.text.template import ChatTemplate
from pumice.server.call_forms import check_call_form
from pumice.server.errors import ApiError, unsupported
from pumice.server.request import ChatRequest


def make_prompt(request: ChatRequest, chat: Chat, context: int) -> Conversation:
    template = chat.template.chosen(bool(request.offered_tools))
    variables = _variables(request, template)
    try:
        prompt = chat.conversation(request.messages, variables, context=context)
    except ConversationError as error:
        code = "unsupported_parameter" if isinstance(error, DroppedError) else None
        raise ApiError(400, str(error), param=error.part, code=code) from None
    if request.offered_tools:
        unasked = prompt.variables | {"add_generation_prompt": False}
        check_call_form(lambda turns, tools: template.render(turns, unasked | {"tools": tools}))
    _check_variables(request, template, prompt)
    return prompt


def opens_thinking(prompt: Conversation) -> bool:
    return prompt.text.rstrip().endswith(THINK)


def _variables(request: ChatRequest, template: ChatTemplate) -> dict[str, Any]:
    variables: dict[str, Any] = {"tools": [tool.for_template() for tool in request.offered_tools]}
    effort = request.reasoning_effort
    if effort == "none":
        variables["enable_thinking"] = False
    is_switched_off = effort == "none" and template.reads("enable_thinking")
    if effort and template.reads("reasoning_effort") and not is_switched_off:
        variables["reasoning_effort"] = effort
    elif effort not in (None, "none"):
        advice = "This model's chat template has no efforts. "
        advice += 'Use "none", or chat_template_kwargs.enable_thinking.'
        raise unsupported("reasoning_effort", advice)
    return variables | {k: v for k, v in request.chat_template_kwargs.items() if v is not None}


def _check_variables(request: ChatRequest, template: ChatTemplate, prompt: Conversation) -> None:
    """A template with no switch for thinking may still do as the request asks."""
    given = {name for name, value in request.chat_template_kwargs.items() if value is not None}
    for name in sorted(given - {"enable_thinking"}):
        if not template.reads(name):
            advice = "This model's chat template has no such variable."
            raise unsupported(f"chat_template_kwargs.{name:.80}", advice)
    wanted = prompt.variables.get("enable_thinking")
    param = "chat_template_kwargs.enable_thinking"
    if wanted is False and opens_thinking(prompt):
        param = param if "enable_thinking" in given else "reasoning_effort"
        raise unsupported(param, "This model always thinks.")
    if wanted and not (opens_thinking(prompt) or template.reads("enable_thinking")):
        raise unsupported(param, "This model's chat template can't turn thinking on.")
