"""Responses: JSON, and server-sent events."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

from pydantic_core import to_json
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from tilewise.server.errors import ApiError
from tilewise.server.replies import Json

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back
]


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content)


class EventStream(Response):
    """Unlike `StreamingResponse`, sends its status only with the first chunks, and always closes their source."""

    def __init__(self, batches: AsyncGenerator[list[Json], None]) -> None:
        super().__init__()
        self._batches = batches

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._batches) as batches:
            first = await anext(batches)
            await send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})
            await send(events(first))
            async for chunks in batches:
                await send(events(chunks))
        await send(events([], last=True))


def events(chunks: Iterable[Json], *, last: bool = False) -> Message:
    body = b"".join(b"data: %s\n\n" % to_json(chunk) for chunk in chunks)
    return {"type": "http.response.body", "body": body + b"data: [DONE]\n\n" * last, "more_body": not last}


def error_response(error: ApiError) -> Response:
    return JsonResponse(error.body(), error.status, error.headers)
