"""The answers of /v1/chat/completions and /v1/completions, whole or in chunks."""

import json
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator

from pumice.llm.text.calls.parser import Text, joined
from pumice.llm.text.calls.reading import Call
from pumice.server.reply import Json, Reply, new_id
from pumice.server.request import Finish, Piece, TextRequest


def as_text(call: Call) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


class _ChoicesReply(Reply):
    last_words = b"data: [DONE]\n\n"
    _PREFIX: str
    _WHOLE: str
    _CHUNK: str

    def __init__(self, request: TextRequest, streams: bool, streams_usage: bool) -> None:
        super().__init__(request, streams)
        self._streams_usage = streams_usage
        self._has_odds = request.options["logprobs"] is not None
        self._id, self._created = new_id(self._PREFIX), int(time.time())
        self._counts = Counter[int]()
        """For each answer that has begun, its calls so far, or in a completion its characters."""

    def whole(self, answers: list[Piece], finish: Finish) -> Json:
        choices = [self._choice(each, self._said(each)) for each in answers]
        return self._object(self._WHOLE, choices) | {"usage": _usage(finish)}

    def chunks(self, event: Piece | Finish) -> Iterator[Json]:
        usage: Json = {"usage": None} if self._streams_usage else {}
        if isinstance(event, Piece):
            for choice in self._deltas(event):
                yield self._object(self._CHUNK, [choice]) | usage
        elif self._streams_usage:
            yield self._object(self._CHUNK, []) | {"usage": _usage(event)}

    def _object(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self._id, "object": kind, "created": self._created, "model": self.model}
        return head | {"choices": choices}

    def _choice(self, piece: Piece, fields: Json) -> Json:
        odds = self._odds(piece) if self._has_odds and (piece.odds or not self.streams) else None
        return {"index": piece.choice, **fields, "logprobs": odds, "finish_reason": piece.reason}

    @abstractmethod
    def _said(self, answer: Piece) -> Json: ...

    @abstractmethod
    def _deltas(self, piece: Piece) -> Iterator[Json]: ...

    @abstractmethod
    def _odds(self, piece: Piece) -> Json: ...


class ChatReply(_ChoicesReply):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _said(self, answer: Piece) -> Json:
        content = joined(answer.parts, "content")
        message: Json = {"role": "assistant", "content": content}
        if reasoning := joined(answer.parts, "reasoning_content"):
            message["reasoning_content"] = reasoning
        if calls := [_tool_call(part) for part in answer.parts if isinstance(part, Call)]:
            message |= {"content": content or None, "tool_calls": calls}
        return {"message": message}

    def _deltas(self, piece: Piece) -> Iterator[Json]:
        """Clients expect the role, each part and the reason to end in a chunk of its own."""
        index, odds = piece.choice, piece.odds
        deltas: list[Json] = []
        # OpenAI's client must meet the choices in their order.
        for first in range(len(self._counts), index + 1):
            self._counts[first] = 0
            yield self._choice(Piece(first, []), {"delta": {"role": "assistant", "content": ""}})
        for part in piece.parts:
            if isinstance(part, Text):
                deltas.append({part.field: part.text})
            else:
                deltas.append({"tool_calls": [{"index": self._counts[index]} | _tool_call(part)]})
                self._counts[index] += 1
        if odds and not piece.parts:
            deltas.append({})
        for delta in deltas:
            yield self._choice(
                Piece(index, [], odds if delta is deltas[-1] else ()), {"delta": delta}
            )
        if piece.reason:
            yield self._choice(Piece(index, [], reason=piece.reason), {"delta": {}})

    def _odds(self, piece: Piece) -> Json:
        return {"content": [each.with_rivals() for each in piece.odds], "refusal": None}


class CompletionReply(_ChoicesReply):
    _PREFIX, _WHOLE, _CHUNK = "cmpl-", "text_completion", "text_completion"

    def _said(self, answer: Piece) -> Json:
        return {"text": joined(answer.parts, "content")}

    def _deltas(self, piece: Piece) -> Iterator[Json]:
        if piece.parts or piece.odds or piece.reason:
            yield self._choice(piece, self._said(piece))

    def _odds(self, piece: Piece) -> Json:
        """Offsets count from the start of the answer."""
        tokens, offsets, tops = [], [], []
        for each in piece.odds:
            tokens.append(each.as_json()["token"])
            offsets.append(self._counts[piece.choice])
            self._counts[piece.choice] += len(tokens[-1])
            tops.append(top := dict[str, float]())
            for rival in (*each.rivals, each):  # parts of characters all have the same text
                top.setdefault(rival.as_json()["token"], rival.logprob)
        logprobs = [each.logprob for each in piece.odds]
        return {
            "tokens": tokens,
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": offsets,
        }


def _tool_call(call: Call) -> Json:
    function = {"name": call.name, "arguments": as_text(call)}
    return {"id": new_id("call_"), "type": "function", "function": function}


def _usage(finish: Finish) -> Json:
    return {
        "prompt_tokens": finish.prompt_tokens,
        "completion_tokens": finish.completion_tokens,
        "total_tokens": finish.prompt_tokens + finish.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": finish.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
    }
