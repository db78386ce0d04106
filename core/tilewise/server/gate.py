"""Who may call. All of it is decided from the headers, before any body is read."""

import hmac
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tilewise.server.errors import ApiError
from tilewise.server.events import error_response
from tilewise.server.options import ServerArgs
from tilewise.server.page import page_response

_CHALLENGE = {"WWW-Authenticate": "Bearer"}


class Gate:
    def __init__(self, app: ASGIApp, args: ServerArgs) -> None:
        self._app, self._origins = app, args.allowed_origins
        self._keys = [key.encode() for key in args.api_key]
        self._hosts = {"localhost", *(host.lower() for host in args.allowed_hosts)}
        # A hostile page can point its own name at 127.0.0.1 and so become same-origin. It still has no key.
        exposed = not self._keys and _is_loopback(args.host)
        self._checks_host = "*" not in self._hosts and (exposed or bool(args.allowed_hosts))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and scope["path"] != "/health"
        refusal = self._refusal(scope["method"], Headers(scope=scope)) if guarded else None
        if refusal is None:
            await self._app(scope, receive, send)
        elif refusal.status == 401 and scope["path"] == "/":
            # A browser cannot send the key unasked. The page is the same file for everyone, and asks for it.
            await page_response(401, _CHALLENGE)(scope, receive, send)
        else:
            await error_response(refusal)(scope, receive, send)

    def _refusal(self, method: str, headers: Headers) -> ApiError | None:
        host = headers.get("host", "localhost")
        if self._checks_host and not self._knows(host):
            return ApiError(403, f"this server does not answer to {host[:255]!r}; name it in --allowed-hosts")
        if method not in ("GET", "HEAD") and self._is_foreign(headers):
            return ApiError(403, "a page of another site sent this request; name its origin in --allowed-origins")
        if self._keys and not self._has_key(headers):
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            return ApiError(401, message, code="invalid_api_key", headers=_CHALLENGE)
        return None

    def _knows(self, host: str) -> bool:
        with suppress(ValueError):
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            return name in self._hosts or name.endswith(".localhost") or bool(ip_address(name))
        return False

    def _is_foreign(self, headers: Headers) -> bool:
        origin = headers.get("origin")
        if origin is None or origin in self._origins or "*" in self._origins:
            return False
        if site := headers.get("sec-fetch-site"):  # the browser's own verdict holds behind a proxy too
            return site != "same-origin"
        return origin.partition("://")[2] != headers.get("host")

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token.strip().encode("latin-1")
        return scheme.lower() == "bearer" and any(hmac.compare_digest(given, key) for key in self._keys)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"
