"""The server's image loading, opened up to the files, hosts and object stores of the job's owner."""

import asyncio
import posixpath
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote, urlsplit
from urllib.request import url2pathname

import fsspec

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
        self._base, self._guarded, self._limit = base, bool(args.allowed_media_domains), args.max_request_bytes
        self._readers = ThreadPoolExecutor(64, "tilewise-stores")
        super().__init__(intake, args, Fetcher(args, any_host=not self._guarded))

    async def __aexit__(self, *error: object) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        await super().__aexit__(*error)

    async def read(self, url: str, ticket: Ticket) -> bytes | Path:
        """A local file stays a path, so that a row that waits does not hold its bytes."""
        if url[:7].lower() == "file://":
            return Path(url2pathname(urlsplit(url).path))
        if not _URL.match(url):
            if not _URL.match(self._base):
                return Path(self._base, posixpath.expanduser(url))  # Path's raises on a name such as ~a.png
            url = posixpath.join(self._base, quote(url) if _HTTP.match(self._base) else url.removeprefix("./"))
        if _HTTP.match(url):
            return await super().read(url, ticket)
        if self._guarded and ("::" in url or ".." in url.split("/") or not url.startswith(f"{self._base}/")):
            # ftp://, and fsspec's chains such as zip://a::http://b, would reach any host.
            raise InputError(f"{url[:100]!r}: with --allowed-media-domains, a URL is http, https or beside the input")
        data = await asyncio.wrap_future(self._readers.submit(_read_stored, url, self._limit))
        ticket.charge(len(data))
        return data


def _read_stored(url: str, limit: int) -> bytes:
    """Stops once it is past `limit`."""
    try:
        files, path = fsspec.url_to_fs(url)
        return files.cat_file(path, 0, limit + 1)
    except Exception as error:  # each store has errors of its own
        raise InputError(f"{url[:100]!r} could not be read ({type(error).__name__}: {str(error)[:200]})") from None
