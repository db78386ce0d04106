"""From image parts to images that intake may see. To intake a plain string is a path, so none gets there."""

import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from tilewise.contract.errors import InputError
from tilewise.contract.geometry import Size
from tilewise.intake.images import is_data_url
from tilewise.intake.intake import Intake
from tilewise.intake.planning import LowDetail
from tilewise.server.admission import Ticket
from tilewise.server.fetch import Fetcher
from tilewise.server.local_files import read_local
from tilewise.server.options import RequestArgs
from tilewise.server.protocol import Part
from tilewise.server.tensors import read_embeds

_FETCHES_AT_ONCE = 8  # for one request


class Media:
    """An async context manager. A subclass reaches other sources by overriding `read`."""

    def __init__(self, intake: Intake, args: RequestArgs, fetcher: Fetcher) -> None:
        self._intake, self._args, self._fetcher = intake, args, fetcher
        self._threads = ThreadPoolExecutor(2, "tilewise-media")

    async def __aenter__(self) -> Self:
        await self._fetcher.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        await self._fetcher.__aexit__()

    async def resolve(self, parts: Sequence[Part], ticket: Ticket) -> list[object]:
        """What stands for each of these image parts in a `Chat`."""
        self._intake.check_image_count(len(parts))
        urls = {part.image_url.url for part in parts if part.image_url and not is_data_url(part.image_url.url)}
        files = await self._read_all(urls, ticket) if urls else {}
        return [await self._image(part, files) for part in parts]

    async def read(self, url: str, ticket: Ticket) -> bytes | Path:
        """The file that any URL but a data URL names. Its bytes are charged to the ticket."""
        try:
            if len(url) > 8192 or not re.match("(https?|file)://", url, re.IGNORECASE):
                raise InputError("an image URL is a data URL, or http, https or file in at most 8,192 characters")
            if url[:4].lower() == "file":
                return await read_local(url, self._args.allowed_local_media_path, ticket)
            return await self._fetcher.fetch(url, ticket)
        except InputError as error:
            raise InputError(f"{url[:100]!r}: {error}") from None

    async def heavy[T](self, work: Callable[..., T], *arguments: object) -> T:
        """Runs work on whole images: few at a time, to bound memory, and away from the threads of intake."""
        return await asyncio.wrap_future(self._threads.submit(work, *arguments))

    def check_size(self, size: Size) -> None:
        if size.area > self._args.max_image_pixels:
            raise InputError(
                f"the image is {size.width}x{size.height}, but the limit is {self._args.max_image_pixels:,} pixels; "
                "scale it down or raise --max-image-pixels"
            )

    async def _image(self, part: Part, files: Mapping[str, bytes | Path]) -> object:
        if part.image_url is None:
            assert part.image_embeds is not None
            if not self._args.enable_mm_embeds:
                raise InputError("image_embeds is not accepted; send the image or set --enable-mm-embeds")
            return await self.heavy(read_embeds, part.image_embeds)
        url = part.image_url.url
        image = url if is_data_url(url) else files[url]
        return LowDetail(image) if (part.detail or part.image_url.detail) == "low" else image

    async def _read_all(self, urls: set[str], ticket: Ticket) -> dict[str, bytes | Path]:
        files: dict[str, bytes | Path] = {}

        async def read_next() -> None:
            while urls:
                url = urls.pop()
                files[url] = await self.read(url, ticket)

        try:
            async with asyncio.timeout(self._args.media_timeout), asyncio.TaskGroup() as group:
                for _ in range(min(len(urls), _FETCHES_AT_ONCE)):
                    group.create_task(read_next())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        except TimeoutError:
            raise InputError(
                f"the images were not fetched within {self._args.media_timeout:g} s; "
                "send data URLs or raise --media-timeout"
            ) from None
        return files
