"""/v1/embeddings, and /v1/rerank in the form that Jina, Cohere and llama.cpp share."""

import base64
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from pumice.server.fields import MAX_TEXTS, Body, Texts, Whole
from pumice.server.openai.bodies import HARMLESS
from pumice.server.reply import Json, Reply
from pumice.server.request import EmbedRequest, Finish, Piece, RerankRequest


class EmbeddingsBody(Body):
    HARMLESS: ClassVar = HARMLESS

    input: Texts = Field(min_length=1)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Whole | None = None
    truncate: bool = False
    prompt_name: str | None = None

    def reply(self) -> Reply:
        settings = self.model_dump(include={"dimensions", "truncate", "prompt_name"})
        request = EmbedRequest(texts=self.input, **settings)
        return _EmbeddingsReply(request, self.encoding_format == "base64")


class _EmbeddingsReply(Reply):
    def __init__(self, request: EmbedRequest, as_base64: bool) -> None:
        super().__init__(request)
        self._as_base64 = as_base64

    def whole(self, answers: list[Piece], finish: Finish) -> Json:
        rows = finish.result.astype("<f4")
        values = [base64.b64encode(x).decode() for x in rows] if self._as_base64 else rows.tolist()
        data = [{"object": "embedding", "index": n, "embedding": x} for n, x in enumerate(values)]
        return {"object": "list", "model": self.model, "data": data, "usage": _usage(finish)}


def _text(document: Any) -> Any:
    return document.get("text", document) if isinstance(document, dict) else document


class RerankBody(Body):
    HARMLESS: ClassVar = HARMLESS

    query: str
    documents: list[Annotated[str, BeforeValidator(_text)]] = Field(
        min_length=1, max_length=MAX_TEXTS, fail_fast=True
    )
    top_n: Whole | None = Field(None, ge=1)
    return_documents: bool = False
    truncate: bool = False

    def reply(self) -> Reply:
        request = RerankRequest(query=self.query, documents=self.documents, truncate=self.truncate)
        return _RerankReply(request, self.top_n, self.documents if self.return_documents else None)


class _RerankReply(Reply):
    def __init__(self, request: RerankRequest, most: int | None, shown: list[str] | None) -> None:
        super().__init__(request)
        self._most, self._shown = most, shown

    def whole(self, answers: list[Piece], finish: Finish) -> Json:
        ranked = sorted(enumerate(finish.result.tolist()), key=lambda pair: -pair[1])
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": self._shown[index]}} if self._shown else {})
            for index, score in ranked[: self._most]
        ]
        return {"object": "list", "model": self.model, "results": results, "usage": _usage(finish)}


def _usage(finish: Finish) -> Json:
    return {"prompt_tokens": finish.prompt_tokens, "total_tokens": finish.prompt_tokens}
