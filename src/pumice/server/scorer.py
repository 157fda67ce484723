"""Answers requests for embeddings and rankings. Only the worker's thread calls it."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pumice.errors import ModelError
from pumice.host.types import Floats
from pumice.llm.embedding.texts import Text
from pumice.llm.model import Model, embedder_of
from pumice.server.errors import refusal
from pumice.server.keeper import Events
from pumice.server.request import EmbedRequest, Finish, Request, RerankRequest

# A request's turn is about so many tokens. A short request then doesn't wait for all of a long one.
_TURN_TOKENS = 4096


class Scorer:
    """Its requests take turns, and each does its own work, so there is no step to share."""

    cache_bytes = (0, 0)

    def __init__(self, model: Model) -> None:
        self.model, self._embedder = model, embedder_of(model)

    def step(self) -> None:
        pass

    def read_ahead(self, *_: object) -> None:
        pass

    def check(self) -> None:
        if self.model.task == "rerank":
            self.model.rerank("a", ["a"])
        else:
            self.model.embed("a")

    def answer(self, request: Request, owner: bytes) -> Events:
        embedder, param = self._embedder, "documents"
        try:
            if isinstance(request, RerankRequest):
                pairs = embedder.pairs(request.query, request.documents, request.truncate)
                return _in_turns(pairs, partial(embedder.scores, progress=None))
            assert isinstance(request, EmbedRequest)
            run = partial(embedder.vectors, dimensions=request.dimensions, progress=None)
            param = "dimensions"
            run([])
            param = "input"
            texts = embedder.texts(request.texts, request.prompt_name, None, request.truncate)
            return _in_turns(texts, run)
        except (ValueError, ModelError) as error:
            raise refusal(error, param) from None


def _in_turns(texts: list[Text], run: Callable[[list[Text]], Floats]) -> Events:
    results, start, tokens = list[Floats](), 0, 0
    for end, text in enumerate(texts, 1):
        tokens += len(text.ids)
        if tokens >= _TURN_TOKENS or end == len(texts):
            if results:
                yield None
            results.append(run(texts[start:end]))
            start, tokens = end, 0
    yield Finish(sum(len(text.ids) for text in texts), result=np.concatenate(results))
