"""The routes."""

import asyncio
import time
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from pumice.server.errors import ApiError
from pumice.server.gate import Gate
from pumice.server.origins import Origins
from pumice.server.owner import owner_of
from pumice.server.request import ChatRequest, CompletionRequest, read_request
from pumice.server.responses import AnswerResponse, JsonResponse, error_response
from pumice.server.worker import Worker

_ROUTES = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"

R = TypeVar("R", ChatRequest, CompletionRequest)


def make_app(worker: Worker, name: str, api_key: str | None, origins: Origins) -> FastAPI:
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
    head = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "pumice"}

    def card() -> dict[str, object]:
        return head | {"max_model_len": worker.keeper.facts.context_length}

    def read(kind: type[R], http: Request) -> tuple[R, bytes]:
        request = read_request(kind, http.scope["upload"].body())
        return request, owner_of(http, request)

    async def answer(kind: type[R], http: Request) -> Response:
        # Checking a large body takes long enough to hold up the streams.
        request, owner = await asyncio.to_thread(read, kind, http)
        http.scope["upload"].release()
        return AnswerResponse(worker, request, owner, name)

    @app.post("/v1/chat/completions")
    async def chat(http: Request) -> Response:
        return await answer(ChatRequest, http)

    @app.post("/v1/completions")
    async def complete(http: Request) -> Response:
        return await answer(CompletionRequest, http)

    @app.get("/v1/models")
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": [card()]})

    @app.get("/v1/models/{wanted:path}")
    async def one_model(wanted: str) -> Response:
        if wanted != name:
            message = f"This server has only the model {name}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return JsonResponse(card())

    @app.get("/health")
    @app.head("/health")
    async def health(http: Request) -> Response:
        await worker.check_up()
        load, failure, facts = worker.load, worker.failure, worker.keeper.facts
        device = {"device": facts.device, "emulated": facts.emulated}
        queue = {"busy": load > 0, "waiting": max(load - worker.parallel, 0)}
        queue |= {"parallel": worker.parallel, "max_queue": worker.bound}
        if failure is None:
            return JsonResponse({"status": "ok"} | device | queue)
        # The reason may name the model's files.
        reason = failure if http.scope["admitted"] else "Send the API key to see the reason."
        error = ApiError(503, reason, code="device_error").body()
        return JsonResponse({"status": "stopped"} | device | queue | error, 503)

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(http: Request, error: HTTPException) -> Response:
        message = f"There is no {http.method} {http.scope['path']:.200}. The routes are {_ROUTES}."
        response = error_response(ApiError(error.status_code, message, code="unknown_url"))
        response.headers.update(error.headers or {})
        return response

    return app
