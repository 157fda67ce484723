"""What a route gives the server: a neutral request, and the way to write its answer."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from pumice.server.errors import ApiError
from pumice.server.request import Finish, Piece, Request

Json = dict[str, Any]


class Reply(ABC):
    """Of one request. A stream is of server-sent events, unless a subclass frames it otherwise."""

    content_type = b"text/event-stream; charset=utf-8"
    last_words = b""
    """What ends a stream that had no error."""
    keep_seconds: float | None = None
    """How long the model should stay loaded afterwards, if the client has said."""

    def __init__(self, request: Request, streams: bool = False) -> None:
        self.request = request
        self.streams = streams
        self.model = ""
        """The name of the model that answers, and below it how long that took to load."""
        self.load_seconds = 0.0

    @abstractmethod
    def whole(self, answers: list[Piece], finish: Finish) -> Json: ...

    def chunks(self, event: Piece | Finish) -> Iterator[Json]:
        raise NotImplementedError

    def failure(self, error: ApiError) -> Json:
        """The last object of a stream that has begun."""
        return error.body()

    def framed(self, chunk: Json) -> bytes:
        return b"data: %s\n\n" % encoded(chunk)


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex[:24]}"


def encoded(content: Any) -> bytes:
    """In ASCII, since some clients end an event's line at Unicode's line separators too."""
    return json.dumps(content, separators=(",", ":")).encode()
