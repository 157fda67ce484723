"""Foresees how the next prompt of a chat will start, so that an idle model can read it early."""

from dataclasses import replace

from pumice.errors import ModelError
from pumice.llm.engine.prefixes import shared_length
from pumice.llm.folder import Folder
from pumice.llm.model import Model, chat_of
from pumice.llm.text.calls.parser import Part, joined
from pumice.llm.text.calls.reading import Call
from pumice.server.errors import ApiError
from pumice.server.prompt import begun_answer, fitted, make_prompt
from pumice.server.request import ChatRequest


def next_start(request: ChatRequest, answer: list[Part], model: Model, folder: Folder) -> list[int]:
    """The ids before the words of whoever speaks next, or none if no turn can follow.

    They aren't the answer's own ids: a template writes a past answer in its own way.
    """
    start = begun_answer(request)
    calls = [{"function": part._asdict()} for part in answer if isinstance(part, Call)]
    said = {
        "role": "assistant",
        "content": (start.content if start else "") + joined(answer, "content"),
        "reasoning_content": joined(answer, "reasoning_content") or None,
        "tool_calls": calls,
    }
    before = request.messages[:-1] if start else request.messages

    def ids(words: str) -> list[int]:
        reply = {"role": "tool" if calls else "user", "content": words}
        later = replace(request, messages=[*before, said, reply], continues=False)
        prompt = make_prompt(fitted(later, model, folder), chat_of(model), model.context_length)
        return folder.tokenizer.encode_rendered(prompt.text)

    try:
        one, other = ids("a"), ids("b")
    except (ApiError, ModelError, ValueError):
        return []
    return one[: shared_length(one, other)] if len(one) <= model.context_length else []
