"""The images under a folder, as rows."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from tilewise.batch.rows import Question, digest

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".tif", ".tiff", ".bmp", ".avif", ".heic", ".heif"}


def folder_rows(files: AbstractFileSystem, root: str) -> Iterator[Question]:
    """A row's id is its path below `root`. Its size tells a file from another of the same name."""
    for path, size in _local(root) if isinstance(files, LocalFileSystem) else _stored(files, root):
        name = PurePosixPath(path).relative_to(root)
        if name.suffix.lower() in _SUFFIXES and not any(part.startswith(".") for part in name.parts):
            # Left bare, a name such as `data:1.png` would be taken for a URL, and `~/1.png` for one at home.
            image = f"./{name}" if ":" in name.parts[0] or name.parts[0].startswith("~") else str(name)
            yield Question(id=str(name), place=str(name), digest=digest(size), images=(image,))


def _local(root: str) -> Iterator[tuple[str, int | None]]:
    """fsspec would hold a record of every file in a folder, and pass over linked folders."""

    def refuse(error: OSError) -> None:
        raise error

    for folder, inner, names in os.walk(root, onerror=refuse, followlinks=True):
        above = {each.resolve() for each in (Path(folder), *Path(folder).parents)}
        inner[:] = sorted(name for name in inner if name[0] != "." and Path(folder, name).resolve() not in above)
        names.sort()
        for name in names:
            path = Path(folder, name)
            yield str(path), path.stat().st_size if path.exists() else None


def _stored(files: AbstractFileSystem, root: str) -> Iterator[tuple[str, int | None]]:
    for _, _, found in files.walk(root, detail=True, on_error="raise"):
        yield from sorted((file["name"], file["size"]) for file in found.values())
