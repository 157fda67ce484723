"""The answers of /api/chat and /api/generate: one JSON object, or a line of JSON for each token."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from datetime import datetime, timezone

from pumice.llm.text.calls.parser import Part, joined
from pumice.llm.text.calls.reading import Call
from pumice.server.errors import ApiError
from pumice.server.ollama.context import context_of
from pumice.server.reply import Json, Reply, encoded, new_id
from pumice.server.request import ChatRequest, Finish, Piece, Request


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class OllamaReply(Reply):
    content_type = b"application/x-ndjson"

    def __init__(self, request: Request, streams: bool, keep_seconds: float | None) -> None:
        super().__init__(request, streams)
        self.keep_seconds = keep_seconds
        self._started = time.monotonic()

    def failure(self, error: ApiError) -> Json:
        return {"error": str(error)}

    def framed(self, chunk: Json) -> bytes:
        return encoded(chunk) + b"\n"

    def _costs(self, finish: Finish) -> Json:
        return {
            "total_duration": _nanoseconds(time.monotonic() - self._started),
            "load_duration": _nanoseconds(self.load_seconds),
            "prompt_eval_count": finish.prompt_tokens,
        }


class _TextReply(OllamaReply):
    _reason = "stop"
    _calls = 0

    def whole(self, answers: list[Piece], finish: Finish) -> Json:
        if not answers:
            reason = "unload" if self.keep_seconds == 0 else "load"
            return self._line(Piece(0, [])) | {"done": True, "done_reason": reason}
        return self._line(answers[0]) | self._ending(finish)

    def chunks(self, event: Piece | Finish) -> Iterator[Json]:
        if isinstance(event, Finish):
            yield self._line(Piece(0, [])) | self._ending(event)
            return
        line = self._line(event)
        if event.parts or event.odds:
            yield line

    def _line(self, piece: Piece) -> Json:
        if piece.reason == "length":
            self._reason = piece.reason
        line = {"model": self.model, "created_at": timestamp(time.time())}
        odds = {"logprobs": [each.with_rivals() for each in piece.odds]} if piece.odds else {}
        return line | self._said(piece.parts) | odds | {"done": False}

    def _ending(self, finish: Finish) -> Json:
        return {
            "done": True,
            "done_reason": self._reason,
            **self._costs(finish),
            "prompt_eval_duration": _nanoseconds(finish.prompt_seconds),
            "eval_count": finish.completion_tokens,
            "eval_duration": _nanoseconds(finish.answer_seconds),
        }

    @abstractmethod
    def _said(self, parts: list[Part]) -> Json: ...


class ChatReply(_TextReply):
    def _said(self, parts: list[Part]) -> Json:
        message: Json = _thinking(parts) | {
            "role": "assistant",
            "content": joined(parts, "content"),
        }
        for call in (part for part in parts if isinstance(part, Call)):
            function = {"index": self._calls, **call._asdict()}
            message.setdefault("tool_calls", []).append(
                {"id": new_id("call_"), "function": function}
            )
            self._calls += 1
        return {"message": message}


class GenerateReply(_TextReply):
    def _said(self, parts: list[Part]) -> Json:
        return {"response": joined(parts, "content")} | _thinking(parts)

    def _ending(self, finish: Finish) -> Json:
        ending = super()._ending(finish)
        if isinstance(self.request, ChatRequest):
            said = {"role": "assistant", "content": joined(finish.result, "content")}
            ending["context"] = context_of([*self.request.messages, said])
        return ending


def _thinking(parts: list[Part]) -> Json:
    thought = joined(parts, "reasoning_content")
    return {"thinking": thought} if thought else {}


def _nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(round(seconds * 1e9), 1)
