"""The life of a POST request: admitted, read within bounds, cancelled when its client leaves, and always answered."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tilewise.contract.errors import EngineDeadError
from tilewise.server.admission import Admission, Ticket
from tilewise.server.errors import ApiError, reported
from tilewise.server.events import error_response, events
from tilewise.server.metrics import Metrics
from tilewise.server.protocol import read_json

_CLIENT_LEFT = 499


class Halt:
    """Ends all requests, now and later, without the help of an engine that may be stuck."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._event = asyncio.Event()

    def set(self, reason: str) -> None:
        self.reason = self.reason or reason
        self._event.set()

    async def wait(self) -> None:
        await self._event.wait()
        raise EngineDeadError(self.reason)


class Supervisor:
    """Leaves the parsed body and the ticket in the request's `state`."""

    def __init__(self, app: ASGIApp, admission: Admission, metrics: Metrics, halt: Halt, timeout: float) -> None:
        self._app, self._admission, self._metrics, self._halt, self._timeout = app, admission, metrics, halt, timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        client = _Client(send, self._timeout)
        try:
            with self._admission.ticket() as ticket:
                await _first_of(self._serve(scope, receive, client, ticket), self._halt.wait())
            status = client.status
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            refusal = reported(error)
            status = refusal.status
            with suppress(ClientDisconnect):
                if client.status:
                    await client.send(events([refusal.body()], last=True))
                else:
                    await error_response(refusal)(scope, receive, client.send)
        self._metrics.count_status(status)

    async def _serve(self, scope: Scope, receive: Receive, client: "_Client", ticket: Ticket) -> None:
        request = Request(scope, receive)
        request.state.ticket, request.state.json = ticket, read_json(await self._read(request, ticket))

        async def watch() -> None:
            await receive()  # after the body, all that can come is the end of the connection or of the response
            if not client.answered:
                raise ClientDisconnect

        await _first_of(self._app(scope, receive, client.send), watch())

    async def _read(self, request: Request, ticket: Ticket) -> bytes:
        headers = request.headers
        # A browser sends JSON to another site only with that site's consent.
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "the body must be JSON; send Content-Type: application/json")
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError(415, "a compressed body is not accepted; send it without Content-Encoding")
        ticket.expect(int(headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(self._timeout):
                async for piece in request.stream():
                    ticket.charge(len(piece))
                    body += piece
        except TimeoutError:
            message = f"the body did not arrive within {self._timeout:g} s; send less or raise --client-timeout"
            raise ApiError(408, message, headers={"Connection": "close"}) from None
        return bytes(body)


class _Client:
    """One that stops reading counts as gone."""

    def __init__(self, send: Send, timeout: float) -> None:
        self._send, self._timeout = send, timeout
        self.status, self.answered = 0, False

    async def send(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await self._send(message)
        except TimeoutError:
            raise ClientDisconnect from None
        if message["type"] == "http.response.start":
            self.status = message["status"]
        else:
            self.answered = not message.get("more_body")


async def _first_of(*work: Awaitable[None]) -> None:
    """Ends as the first of them to end does, once the others are cancelled."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()
