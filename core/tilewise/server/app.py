"""The routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware import Middleware
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from tilewise.async_llm import AsyncLLM
from tilewise.server.errors import ApiError
from tilewise.server.events import EventStream, JsonResponse, error_response
from tilewise.server.gate import Gate
from tilewise.server.options import ServerArgs
from tilewise.server.page import page_response
from tilewise.server.protocol import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody, validate
from tilewise.server.service import Service
from tilewise.server.supervisor import Halt, Supervisor
from tilewise.server.tokenizing import Tokenizing

_SCHEMAS = "#/components/schemas/{model}"


def create_app(llm: AsyncLLM, args: ServerArgs, halt: Halt) -> FastAPI:
    service = Service(llm, args)
    tokenizing = Tokenizing(llm, service.translator, service.media)
    app = _bare_app(service, args, halt)

    async def generate(body: ChatBody | CompletionBody, request: Request) -> Response:
        if body.stream:
            return EventStream(service.stream(body, request.state.ticket))
        return JsonResponse(await service.answer(body, request.state.ticket))

    @app.post("/v1/chat/completions", openapi_extra=_takes(ChatBody))
    async def chat(request: Request) -> Response:
        return await generate(validate(ChatBody, request.state.json), request)

    @app.post("/v1/completions", openapi_extra=_takes(CompletionBody))
    async def complete(request: Request) -> Response:
        return await generate(validate(CompletionBody, request.state.json), request)

    @app.post("/tokenize", openapi_extra=_takes(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        return JsonResponse(await tokenizing.tokenize(validate(TokenizeBody, request.state.json), request.state.ticket))

    @app.post("/detokenize", openapi_extra=_takes(DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        return JsonResponse(await tokenizing.detokenize(validate(DetokenizeBody, request.state.json)))

    @app.get("/v1/models")
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": list(map(service.card, service.translator.model_names))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        try:
            return JsonResponse(service.card(name))
        except ApiError as error:
            return error_response(error)

    @app.get("/health")
    async def health() -> Response:
        if llm.errored or halt.reason:
            return error_response(ApiError(503, "the engine has stopped", code="engine_stopped"))
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return page_response()

    bodies = (ChatBody, CompletionBody, TokenizeBody, DetokenizeBody)
    _, schemas = models_json_schema([(body, "validation") for body in bodies], ref_template=_SCHEMAS)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


def _bare_app(service: Service, args: ServerArgs, halt: Halt) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with service.media:
            yield

    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.scope['path'][:100]!r}: {error.detail}"
        return error_response(ApiError(error.status_code, message, headers=error.headers))

    return FastAPI(
        title="Tilewise",
        version=version("tilewise"),
        lifespan=lifespan,
        exception_handlers={HTTPException: no_such_route},
        middleware=[
            Middleware(CORSMiddleware, args.allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"]),
            Middleware(Gate, args),
            Middleware(Supervisor, service.admission, service.metrics, halt, args.client_timeout),
        ],
        docs_url=None,  # both pages load scripts from other sites
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"logs": False},  # they would hold exceptions' messages, which may quote a prompt
    )


def _takes(body: type[Body]) -> dict[str, Any]:
    """The supervisor reads bodies in FastAPI's place, so the routes have to declare them."""
    schema = {"$ref": _SCHEMAS.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
