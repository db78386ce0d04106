"""file:// URLs, kept inside the folder that the operator has allowed."""

import asyncio
import os
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tilewise.contract.errors import InputError
from tilewise.server.admission import Ticket


async def read_local(url: str, folder: Path | None, ticket: Ticket) -> bytes:
    if folder is None:
        raise InputError("local files are not served; send a data URL or set --allowed-local-media-path")
    try:
        path, size = await asyncio.to_thread(_locate, url, folder)
        ticket.charge(size)
        return await asyncio.to_thread(_read, path, size)
    except (OSError, ValueError):
        # One message for every cause, so that a client cannot learn which files exist elsewhere.
        raise InputError("the URL names no readable file under --allowed-local-media-path") from None


def _locate(url: str, folder: Path) -> tuple[Path, int]:
    parts = urlsplit(url)
    named = Path(os.path.normpath(unquote(parts.path)))
    path = Path(os.path.realpath(named, strict=True))
    if parts.netloc not in ("", "localhost") or not path.is_relative_to(folder.resolve()) or not path.is_file():
        raise FileNotFoundError
    return path, path.stat().st_size


def _read(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)
