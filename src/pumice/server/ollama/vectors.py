"""/api/embed, and the older /api/embeddings. Both cut a long text by default, as Ollama does."""

from pydantic import Field

from pumice.llm.embedding.pooling import normalised
from pumice.server.fields import Texts, Whole
from pumice.server.ollama.bodies import OllamaBody
from pumice.server.ollama.lines import OllamaReply
from pumice.server.reply import Json, Reply
from pumice.server.request import EmbedRequest, Finish, Piece, Request


class EmbedBody(OllamaBody):
    input: Texts = Field([])
    truncate: bool = True
    dimensions: Whole = 0

    def reply(self) -> Reply:
        request = Request()
        if self.input not in ([], [""]):
            size = self.dimensions or None
            request = EmbedRequest(texts=self.input, dimensions=size, truncate=self.truncate)
        return _EmbedReply(request, False, self.keep_alive)


class _EmbedReply(OllamaReply):
    """Ollama gives these vectors a length of 1, whatever the model does."""

    def whole(self, answers: list[Piece], finish: Finish) -> Json:
        rows = [] if finish.result is None else [normalised(x).tolist() for x in finish.result]
        return {"model": self.model, "embeddings": rows} | self._costs(finish)


class EmbeddingsBody(OllamaBody):
    prompt: str = ""

    def reply(self) -> Reply:
        request = EmbedRequest(texts=[self.prompt], truncate=True) if self.prompt else Request()
        return _EmbeddingsReply(request, False, self.keep_alive)


class _EmbeddingsReply(OllamaReply):
    def whole(self, answers: list[Piece], finish: Finish) -> Json:
        return {"embedding": [] if finish.result is None else finish.result[0].tolist()}
