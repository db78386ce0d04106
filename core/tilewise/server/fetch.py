"""Downloads from URLs that strangers choose."""

import asyncio
import errno
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any, Self

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from tilewise.contract.errors import InputError
from tilewise.server.addresses import is_public
from tilewise.server.admission import Ticket
from tilewise.server.options import RequestArgs

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "tilewise", "Accept": "image/*", "Accept-Encoding": "identity"}


class Fetcher:
    """An async context manager. The caller bounds the time, and the ticket bounds the bytes."""

    def __init__(self, args: RequestArgs, *, any_host: bool = False) -> None:
        """`any_host` is for URLs that the operator wrote, which may name private hosts."""
        self._any_host = any_host
        self._allowed = {_normal(host) for host in args.allowed_media_domains or ["*"]}
        self._max_redirects = args.max_media_redirects
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        resolver = _Resolver()
        self._stack.push_async_callback(resolver.close)
        self._trusting = await self._session(aiohttp.TCPConnector(resolver=resolver, limit=0))
        self._guarded = await self._session(aiohttp.TCPConnector(resolver=resolver, limit=0, socket_factory=_if_public))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def fetch(self, url: str, ticket: Ticket) -> bytes:
        try:
            return await self._follow(URL(url), ticket)
        except InputError:
            raise
        except ValueError:
            raise InputError("the URL, or one that it redirects to, is not valid") from None
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error, OSError) and error.errno == errno.EACCES:
                raise InputError(
                    "the URL leads to an address that is not public; "
                    "send the image as a data URL, or name its host in --allowed-media-domains"
                ) from None
            # Its message would tell the client the addresses that a name resolves to.
            raise InputError(f"the URL could not be fetched ({type(error).__name__})") from None

    async def _session(self, connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
        session = aiohttp.ClientSession(
            connector=connector,
            headers=_HEADERS,
            trust_env=False,  # a proxy would connect to addresses that the guard never sees
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),  # one client's cookies are not another's
            timeout=aiohttp.ClientTimeout(),
        )
        return await self._stack.enter_async_context(session)

    async def _follow(self, url: URL, ticket: Ticket) -> bytes:
        for _ in range(self._max_redirects + 1):
            async with self._session_for(url).get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return await _read(response, ticket)
                url = url.join(URL(response.headers["Location"]))
        raise InputError(f"the URL redirects more than {self._max_redirects} times; give the image's final URL")

    def _session_for(self, url: URL) -> aiohttp.ClientSession:
        if url.scheme not in ("http", "https") or not url.host:
            raise InputError("the URL, or one that it redirects to, is not http or https with a host")
        if self._any_host or _normal(url.host) in self._allowed - {"*"}:
            return self._trusting
        if "*" not in self._allowed:
            raise InputError(f"the host {url.host[:255]!r} is not among --allowed-media-domains; send a data URL")
        return self._guarded


async def _read(response: aiohttp.ClientResponse, ticket: Ticket) -> bytes:
    if response.status != 200:
        raise InputError(f"the URL answered with status {response.status}")
    if response.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise InputError("the URL answered with a compressed body, which was not asked for; send a data URL")
    ticket.expect(response.content_length or 0)
    data = bytearray()
    async for piece in response.content.iter_any():
        ticket.charge(len(piece))
        data += piece
    return bytes(data)


def _normal(host: str) -> str:
    return host.lower().strip("[]").removesuffix(".")


def _if_public(target: tuple[Any, ...]) -> socket.socket:
    """Sees the very address that the socket will connect to, so no spelling and no second look-up gets past it."""
    family, kind, protocol, _, address = target
    if not is_public(address[0]):
        raise PermissionError(errno.EACCES, "not a public address")
    return socket.socket(family, kind, protocol)


class _Resolver(AbstractResolver):
    """A look-up cannot be cancelled. On the loop's own threads, slow ones would hold up every request's intake."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(64, "tilewise-dns")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        found = await asyncio.wrap_future(
            self._threads.submit(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)
        )
        return [
            ResolveResult(hostname=host, host=str(address[0]), port=port, family=kind, proto=protocol, flags=0)
            for kind, _, protocol, _, address in found
        ]

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
