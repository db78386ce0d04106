"""A job's input, which is read twice: once to check it, and once to answer it."""

import json
import posixpath
import re
from collections.abc import Iterator
from itertools import chain

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tilewise.batch.folders import folder_rows
from tilewise.batch.options import InputArgs
from tilewise.batch.rows import Row
from tilewise.batch.tables import csv_rows, jsonl_rows

_UNDECODED = re.compile("[\udc80-\udcff]")


class Input:
    def __init__(self, name: str, args: InputArgs) -> None:
        self.name, self._args = name, args
        try:
            self._files, self._path = fsspec.url_to_fs(name)
        except ImportError as error:
            raise ValueError(f"{name}: {error}") from None
        # To fsspec, whatever answers over HTTP is a folder of links.
        self._is_folder = not name.lower().startswith(("http://", "https://")) and self._files.isdir(self._path)
        if not self._is_folder and not self._files.isfile(self._path):
            raise ValueError(f"{name} is neither a file nor a folder")
        base = self._path if self._is_folder else posixpath.dirname(self._path)
        self.base: str = base if isinstance(self._files, LocalFileSystem) else self._files.unstrip_protocol(base)
        """Where relative paths start."""

    def __iter__(self) -> Iterator[Row]:
        try:
            yield from folder_rows(self._files, self._path) if self._is_folder else self._table_rows()
        except (ValueError, LookupError, EOFError) as error:  # an unknown encoding; a cut archive
            raise ValueError(f"{self.name}: {error}") from None

    def _table_rows(self) -> Iterator[Row]:
        lines, head = self._lines(), []
        for line in lines:
            head.append(line)
            if line.strip():
                break
        else:
            return iter(())
        is_json = re.search(r"\.(jsonl?|ndjson)(\.\w+)?$", self._path.lower()) or head[-1].lstrip().startswith("{")
        return (jsonl_rows if is_json else csv_rows)(chain(head, lines), self._args)

    def _lines(self) -> Iterator[str]:
        with self._files.open(self._path, "rb", compression="infer") as file:
            start = file.read(4)
        if start in (b"PK\3\4", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x89PNG") or start.startswith(b"\xff\xd8"):
            raise ValueError("this is not text; give a folder of images, or save the table as CSV or JSONL")
        encoding = self._args.encoding or json.detect_encoding(start)
        with self._files.open(
            self._path, "r", compression="infer", encoding=encoding, errors="surrogateescape"
        ) as file:
            for number, line in enumerate(file, 1):
                if not line.isascii() and _UNDECODED.search(line):
                    raise ValueError(
                        f"line {number} is not in {encoding}; save the file as UTF-8, "
                        "or name its encoding, as --encoding cp1252 for Western Windows"
                    )
                yield line.removeprefix("\ufeff")  # joined files keep their byte-order marks
