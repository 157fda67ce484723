"""The routes."""

import asyncio
import time

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from pumice.llm.model import Model
from pumice.llm.server.errors import ApiError
from pumice.llm.server.gate import Gate
from pumice.llm.server.request import ChatRequest, CompletionRequest, read_request
from pumice.llm.server.responses import AnswerResponse, JsonResponse, error_response
from pumice.llm.server.worker import Worker

_ROUTES = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"


def make_app(worker: Worker, model: Model, name: str, api_key: str | None) -> FastAPI:
    # Without a schema there are no pages of documentation, which would load from the internet.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Gate, api_key=api_key)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "pumice"}
    card["max_model_len"] = model.context_length
    device = {"device": model.device.name, "emulated": model.device.emulated}

    async def answer(kind: type[ChatRequest | CompletionRequest], http: Request) -> Response:
        # Checking a large body takes long enough to hold up the streams.
        request = await asyncio.to_thread(read_request, kind, http.scope["body"])
        return AnswerResponse(worker, request, name)

    @app.post("/v1/chat/completions")
    async def chat(http: Request) -> Response:
        return await answer(ChatRequest, http)

    @app.post("/v1/completions")
    async def complete(http: Request) -> Response:
        return await answer(CompletionRequest, http)

    @app.get("/v1/models")
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{wanted:path}")
    async def one_model(wanted: str) -> Response:
        if wanted != name:
            message = f"This server has only the model {name}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return JsonResponse(card)

    @app.get("/health")
    @app.head("/health")
    async def health() -> Response:
        load, failure = worker.load, worker.failure
        queue = {"busy": load > 0, "waiting": max(load - 1, 0), "max_queue": worker.bound}
        if failure is None:
            return JsonResponse({"status": "ok"} | device | queue)
        error = ApiError(503, failure, code="device_error").body()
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
