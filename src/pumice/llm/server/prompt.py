"""Fits a chat request to the model's template, and refuses what the template would pass over."""

from itertools import takewhile, zip_longest
from typing import Any, NamedTuple

from pumice.llm.folder import Folder
from pumice.llm.model import map_strings
from pumice.llm.server.errors import ApiError, unsupported
from pumice.llm.server.parser import THINK
from pumice.llm.server.request import ChatRequest
from pumice.llm.text.template import ChatTemplate, plain_message

Messages = list[dict[str, Any]]


class Prompt(NamedTuple):
    """`messages` and `variables` are for `Model.chat`, and `text` is what they render as."""

    messages: Messages
    variables: dict[str, Any]
    text: str

    @property
    def opens_thinking(self) -> bool:
        return self.text.rstrip().endswith(THINK)


def make_prompt(request: ChatRequest, folder: Folder) -> Prompt:
    template, tokenizer = folder.template, folder.tokenizer
    if template is None:
        message = "This model has no chat template. Use /v1/completions, or an instruct model."
        raise ApiError(400, message, param="messages")
    variables = map_strings(request.template_variables(), tokenizer.escape)

    def rendered(messages: Messages) -> Prompt:
        plain = [plain_message(message) for message in messages]
        text = template.render(plain, tokenizer.named_tokens | variables)
        return Prompt(messages, variables, text)

    messages = _with_one_system_message([each.for_template() for each in request.messages])
    try:
        prompt = rendered(messages)
    except ValueError:
        prompt = rendered(_with_single_calls(messages))
    _check_tools(request, template)
    _check_variables(request, template, prompt)
    return prompt


def _with_one_system_message(messages: Messages) -> Messages:
    """Many clients start with two. Qwen3.5's template refuses that, and DeepSeek's drops one."""
    leading = [each["content"] for each in takewhile(lambda m: m["role"] == "system", messages)]
    if len(leading) < 2:
        return messages
    return [{"role": "system", "content": "\n\n".join(leading)}, *messages[len(leading) :]]


def _with_single_calls(messages: Messages) -> Messages:
    """Llama 3's template takes one call a turn, though its models write several."""
    single: Messages = []
    rest = messages[::-1]
    while rest:
        turn = rest.pop()
        if "tool_calls" not in turn:
            single.append(turn)
            continue
        results = []
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        places = {result["tool_call_id"]: index for index, result in enumerate(results)}
        calls = sorted(turn["tool_calls"], key=lambda call: places.get(call["id"], len(results)))
        for call, result in zip_longest(calls, results):
            single += filter(None, [call and turn | {"tool_calls": [call]}, result])
            turn = {"role": turn["role"], "content": ""}
    return single


def _check_tools(request: ChatRequest, template: ChatTemplate) -> None:
    if request.offered_tools and not template.reads("tools"):
        raise unsupported("tools", "This model's chat template has no place for tools.")
    for index, past in enumerate(request.messages):
        if past.tool_calls and not template.reads("tool_calls"):
            advice = "This model's chat template has no place for calls."
            raise unsupported(f"messages[{index}].tool_calls", advice)


def _check_variables(request: ChatRequest, template: ChatTemplate, prompt: Prompt) -> None:
    """A template with no switch for thinking may still do as the request asks."""
    given = {name for name, value in request.chat_template_kwargs.items() if value is not None}
    for name in sorted(given - {"enable_thinking"}):
        if not template.reads(name):
            advice = "This model's chat template has no such variable."
            raise unsupported(f"chat_template_kwargs.{name:.80}", advice)
    wanted = prompt.variables.get("enable_thinking")
    param = "chat_template_kwargs.enable_thinking"
    if wanted is False and prompt.opens_thinking:
        param = param if "enable_thinking" in given else "reasoning_effort"
        raise unsupported(param, "This model always thinks.")
    if wanted and not (prompt.opens_thinking or template.reads("enable_thinking")):
        raise unsupported(param, "This model's chat template can't turn thinking on.")
