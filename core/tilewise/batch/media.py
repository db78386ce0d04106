"""The server's image loading, opened up to the files, hosts and object stores of the job's owner."""

import asyncio
import posixpath
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import url2pathname

import aiohttp
import fsspec
from yarl import URL

from tilewise.contract.errors import InputError
from tilewise.intake.intake import Intake
from tilewise.server.admission import Ticket
from tilewise.server.fetch import Fetcher
from tilewise.server.media import Media
from tilewise.server.options import RequestArgs

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_HTTP = re.compile("https?://", re.IGNORECASE)


class OwnMedia(Media):
    def __init__(self, intake: Intake, args: RequestArgs, base: str) -> None:
        super().__init__(intake, args)
        self._base, self._readers = base, ThreadPoolExecutor(64, "tilewise-stores")
        if not args.allowed_media_domains:
            self._fetcher = _AnyHost(args)

    async def __aexit__(self, *error: object) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        await super().__aexit__(*error)

    async def _read(self, url: str, ticket: Ticket) -> Any:
        """A local file stays a path, so that a row that waits does not hold its bytes."""
        if url[:7].lower() == "file://":
            return Path(url2pathname(urlsplit(url).path))
        if not _URL.match(url):
            if not _URL.match(self._base):
                return Path(self._base, Path(url).expanduser())
            url = posixpath.join(self._base, quote(url) if _HTTP.match(self._base) else url.removeprefix("./"))
        if _HTTP.match(url):
            return await super()._read(url, ticket)
        if self._args.allowed_media_domains and ("::" in url or not url.startswith(f"{self._base}/")):
            # ftp://, and fsspec's chains such as zip://a::http://b, would reach any host.
            raise InputError(f"{url[:100]!r}: with --allowed-media-domains, a URL is http, https or beside the input")
        data = await asyncio.wrap_future(self._readers.submit(_read_stored, url, self._args.max_request_bytes))
        ticket.charge(len(data))
        return data


class _AnyHost(Fetcher):
    def _session_for(self, url: URL) -> aiohttp.ClientSession:
        return self._trusting if url.scheme in ("http", "https") and url.host else super()._session_for(url)


def _read_stored(url: str, limit: int) -> bytes:
    """Stops once it is past `limit`."""
    try:
        files, path = fsspec.url_to_fs(url)
        return files.cat_file(path, 0, limit + 1)
    except Exception as error:  # each store has errors of its own
        raise InputError(f"{url[:100]!r} could not be read ({type(error).__name__}: {str(error)[:200]})") from None
