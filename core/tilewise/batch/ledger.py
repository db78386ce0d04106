"""Which rows still lack a result. The ids are kept in a temporary file, so that memory does not grow with them."""

import json
import logging
import sqlite3
from collections.abc import Iterator

from tilewise.batch.inputs import Input
from tilewise.batch.results import Results, Stored
from tilewise.batch.rows import Json, Row

logger = logging.getLogger(__name__)

_OPEN, _ANSWERED = 0, 1


class Ledger:
    def __init__(self, source: Input, database: sqlite3.Connection) -> None:
        """Reads the whole input, so that what is wrong with it shows before any work."""
        self._source, self._database = source, database
        self.total = self.answered = self.failed = self.retried = 0
        database.execute("CREATE TABLE rows (id BLOB PRIMARY KEY, digest TEXT, place BLOB, state INT) WITHOUT ROWID")
        for row in source:
            try:
                values = (_bytes(row.id), row.digest, _bytes(row.place), _OPEN)
                database.execute("INSERT INTO rows VALUES (?, ?, ?, ?)", values)
            except sqlite3.IntegrityError:
                first = self._find(row.id)
                assert first is not None
                both = f"{first[1].decode()} and {row.place} both have the id {row.id!r}"
                raise ValueError(f"{source.name}: {both}; give each row its own") from None
            self.total += 1

    def compare(self, results: Results, settings: Json, *, retry_failed: bool) -> None:
        """Takes note of the results so far, and refuses those that this job would not have given."""
        strays, shares_rows = 0, False
        for stored in results:
            shares_rows = shares_rows or self._find(stored.id) is not None
            if stored.failed and retry_failed:
                self.retried += 1
                continue
            _check_settings(results.name, stored.settings, settings)
            if self._take(stored, results.name):
                self.answered += 1
                self.failed += stored.failed
            else:
                strays += 1
        if strays and not shares_rows:
            raise ValueError(f"{results.name} has the results of another input; choose another output")
        if strays:
            logger.warning("%s keeps %d results whose rows are no longer in the input", results.name, strays)

    def open_rows(self) -> Iterator[Row]:
        """Each at most once, and only as it was when it was checked."""
        claim = "UPDATE rows SET state = ? WHERE id = ? AND digest = ? AND state = ?"
        for row in self._source:
            if self._database.execute(claim, (_ANSWERED, _bytes(row.id), row.digest, _OPEN)).rowcount:
                yield row

    def _take(self, stored: Stored, output: str) -> bool:
        if (found := self._find(stored.id)) is None:
            return False
        digest, _, state = found
        if state == _ANSWERED:
            raise ValueError(f"{output} has two results for the id {stored.id!r}; delete one")
        if digest != stored.row_digest:
            way_out = "add --retry-failed" if stored.failed else "delete that result's line, or choose another output"
            raise ValueError(
                f"the row {stored.id!r} of {self._source.name} has changed since {output} got its result; {way_out}"
            )
        self._database.execute("UPDATE rows SET state = ? WHERE id = ?", (_ANSWERED, _bytes(stored.id)))
        return True

    def _find(self, id_: str | int) -> tuple[str, bytes, int] | None:
        return self._database.execute("SELECT digest, place, state FROM rows WHERE id = ?", (_bytes(id_),)).fetchone()


def _check_settings(output: str, before: Json, now: Json) -> None:
    if before == now:
        return

    def shown(settings: Json, name: str) -> str:
        return json.dumps(settings[name], ensure_ascii=False) if name in settings else "not set"

    changes = [
        f"--{name.replace('_', '-')} was {shown(before, name)} and is now {shown(now, name)}"
        for name in before | now
        if before.get(name, ...) != now.get(name, ...)
    ]
    raise ValueError(f"{output} cannot be resumed: {'; '.join(changes)}; restore that, or choose another output")


def _bytes(text: str | int) -> bytes:
    """SQLite's text cannot hold every file name."""
    return str(text).encode(errors="backslashreplace")
