"""The routes. All of them are behind the gate."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse

from pumice.server.cards import Card
from pumice.server.errors import ApiError
from pumice.server.fields import Body, read_body
from pumice.server.gate import Gate
from pumice.server.keeper import Place
from pumice.server.metrics import CONTENT_TYPE, Metrics
from pumice.server.ollama import bodies as ollama
from pumice.server.ollama import listing
from pumice.server.ollama import vectors as ollama_vectors
from pumice.server.openai import bodies as openai
from pumice.server.openai import vectors
from pumice.server.openai.responses import ResponsesBody
from pumice.server.origins import Origins
from pumice.server.owner import owner_of
from pumice.server.reply import Reply
from pumice.server.sending import AnswerResponse, JsonResponse, error_response
from pumice.server.table import Table

# The routes at which a model answers.
BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": openai.ChatBody,
    "/v1/completions": openai.CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/embeddings": vectors.EmbeddingsBody,
    "/v1/rerank": vectors.RerankBody,
    "/api/chat": ollama.ChatBody,
    "/api/generate": ollama.GenerateBody,
    "/api/embed": ollama_vectors.EmbedBody,
    "/api/embeddings": ollama_vectors.EmbeddingsBody,
}
_OF_MODEL_FILES = ("/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete")


def make_app(table: Table, place: Place, api_key: str | None, origins: Origins) -> FastAPI:
    # Without a schema there are no pages of documentation, which would load from the internet.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Gate, api_key=api_key, origins=origins)
    if origins.allowed:
        # It goes outside the gate: a preflight carries no key, and a page must see its errors.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins.allowed,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    metrics = Metrics(table)
    for path, kind in BODIES.items():
        app.post(path)(_answering(kind, table, metrics))
    _add_listings(app, table, place)

    @app.api_route("/", methods=["GET", "HEAD"])
    async def home() -> Response:
        return PlainTextResponse("pumice is running")

    @app.get("/metrics")
    async def measures() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health(http: Request) -> Response:
        return await _health(table, place, http.scope["admitted"])

    @app.exception_handler(ApiError)
    async def refuse(http: Request, error: ApiError) -> Response:
        return error_response(error, http.scope["path"])

    @app.exception_handler(HTTPException)
    async def no_route(http: Request, error: HTTPException) -> Response:
        path = http.scope["path"]
        advice = f"Models answer POST at {', '.join(BODIES)}."
        if path in _OF_MODEL_FILES:
            advice = "No request changes the server's models. Name them after `pumice serve`."
        message = f"There is no {http.method} {path:.200}. {advice}"
        response = error_response(ApiError(error.status_code, message, code="unknown_url"), path)
        response.headers.update(error.headers or {})
        return response

    return app


def _answering(
    kind: type[Body], table: Table, metrics: Metrics
) -> Callable[[Request], Awaitable[Response]]:
    def read(http: Request) -> tuple[Any, Reply, bytes]:
        body = read_body(kind, http.scope["upload"].body())
        return body.model, body.reply(), owner_of(http, body)

    async def answer(http: Request) -> Response:
        # Checking a large body takes long enough to hold up the streams.
        name, reply, owner = await asyncio.to_thread(read, http)
        http.scope["upload"].release()
        return AnswerResponse(table, table.find(name, reply.request.task), reply, owner, metrics)

    return answer


def _add_listings(app: FastAPI, table: Table, place: Place) -> None:
    """None of these loads a model."""

    def entry(card: Card) -> dict[str, object]:
        head = {"id": card.name, "object": "model", "created": int(card.modified)}
        return head | {"owned_by": "pumice", "max_model_len": card.context_length}

    @app.get("/v1/models")
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": [entry(row.card) for row in table.rows]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if not (served := table.named(name)):
            raise table.unknown(name)
        return JsonResponse(entry(served.card))

    @app.api_route("/api/tags", methods=["GET", "HEAD"])
    async def tags() -> Response:
        return JsonResponse({"models": [listing.listed(row.card) for row in table.rows]})

    @app.get("/api/ps")
    async def running() -> Response:
        loaded, on_cpu = (row for row in table.rows if row.worker), place.device == "cpu"
        return JsonResponse(
            {"models": [listing.running(x.card, x.seconds_left, on_cpu) for x in loaded]}
        )

    @app.post("/api/show")
    async def show(http: Request) -> Response:
        body = await asyncio.to_thread(read_body, listing.ShowBody, http.scope["upload"].body())
        return JsonResponse(listing.shown(table.find(body.name, None).card))

    @app.api_route("/api/version", methods=["GET", "HEAD"])
    async def version() -> Response:
        return JsonResponse(listing.versions())


async def _health(table: Table, place: Place, is_admitted: bool) -> Response:
    workers = [row.worker for row in table.rows if row.worker]
    await asyncio.gather(*(worker.check_up() for worker in workers))
    running, waiting = map(sum, zip(*(row.load for row in table.rows), strict=True))
    place = workers[0].keeper.place if workers else place
    state = place._asdict() | {"busy": running + waiting > 0, "waiting": waiting}
    state |= {"parallel": table.limits.parallel, "max_queue": table.limits.queue}
    if not (failure := next((worker.failure for worker in workers if worker.failure), None)):
        return JsonResponse({"status": "ok"} | state)
    # The reason may name the model's files.
    reason = failure if is_admitted else "Send the API key to see the reason."
    error = ApiError(503, reason, code="device_error").body()
    return JsonResponse({"status": "stopped"} | state | error, 503)
