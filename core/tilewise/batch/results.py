"""The results file, which is also the job's only state. Whenever the process dies, it holds no row twice."""

import fcntl
import json
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Self

from tilewise.batch.rows import Json, Row

FORMAT = 1

_OPENING = b'{"id": '
_SYNC_SECONDS = 5  # the work that a power cut can cost


@dataclass(frozen=True)
class Stored:
    id: str | int
    failed: bool
    row_digest: str
    settings: Json
    line: bytes


class Results:
    """A context manager that holds the file's lock. Nothing is changed before `mend`."""

    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path.resolve()
        self._synced = time.monotonic()

    def __enter__(self) -> Self:
        if self._path.exists() and not self._path.is_file():
            raise ValueError(f"{self.name} is not a regular file, so a job could not resume from it; name a file")
        self._file = self._locked(self._path)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[Stored]:
        """Passes over a last line that was cut off."""
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip() and not _is_torn(line):
                    yield self._parse(number, line)

    def mend(self, *, drop_failed: bool) -> None:
        """Leaves whole lines only."""
        with self._writing():
            if drop_failed:
                self._drop_failed()
            last = _last_line(self._file)
            if _is_torn(last):
                self._file.truncate(self._file.seek(0, os.SEEK_END) - len(last))
            elif last:
                self._file.write(b"\n")

    def append(self, row: Row, result: Json, settings: Json) -> None:
        stamp = {"format": FORMAT, "row": row.digest, "settings": settings}
        text = json.dumps(result | {"error": result.get("error"), "tilewise": stamp}, ensure_ascii=False)
        for separator in "\x85\u2028\u2029":  # some readers take these for the end of a line
            text = text.replace(separator, f"\\u{ord(separator):04x}")
        # A file name that is not UTF-8 has lone surrogates, and their backslash form is JSON's too.
        data, end = f"{text}\n".encode(errors="backslashreplace"), self._file.seek(0, os.SEEK_END)
        with self._writing():
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError:
                with suppress(OSError):  # the next run mends it otherwise
                    self._file.truncate(end)
                raise
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def _drop_failed(self) -> None:
        """The copy is locked before it takes the file's place, which it does in one step."""
        draft = self._path.with_name(f".{self._path.name}.retry")
        file = self._locked(draft)
        try:
            draft.chmod(stat.S_IMODE(self._path.stat().st_mode))
            with draft.open("wb") as copy:
                copy.writelines(stored.line for stored in self if not stored.failed)
            os.fsync(file.fileno())
            draft.replace(self._path)
            file, self._file = self._file, file
        finally:
            draft.unlink(missing_ok=True)
            file.close()

    def _locked(self, path: Path) -> FileIO:
        file = FileIO(path, "a+")
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or else a retry has just replaced it
                return file
        file.close()
        raise ValueError(f"another job is writing {self.name}; wait for it, or choose another output")

    def _parse(self, number: int, line: bytes) -> Stored:
        try:
            fields = json.loads(line)
        except ValueError:
            fields = None
        match fields:
            case {"tilewise": {"format": int(version)}} if version > FORMAT:
                raise ValueError(f"{self.name} has format {version}, but this Tilewise knows {FORMAT}; upgrade it")
            case {"id": str(id_) | int(id_), "error": error, "tilewise": {"row": str(row), "settings": dict(settings)}}:
                return Stored(id_, error is not None, row, settings, line)
        raise ValueError(
            f"line {number} of {self.name} is not a result of tilewise batch; "
            "choose another output, or delete the line if it is a damaged result"
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = f"{self.name} cannot be written: {error.strerror}; once it can, the same command resumes"
            raise OSError(error.errno, advice) from None


def _is_torn(line: bytes) -> bool:
    """Whether this is the start of a line of ours. After a power cut, zeros may follow it."""
    if line.endswith(b"\n") or not _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)]):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False


def _last_line(file: FileIO) -> bytes:
    """What follows the last line break."""
    tail, end = b"", file.seek(0, os.SEEK_END)
    while end and b"\n" not in tail:
        start = max(0, end - 65536)
        tail, end = os.pread(file.fileno(), end - start, start) + tail, start
    return tail.rpartition(b"\n")[2]
