"""A job from its input to its results, wherever the rows are answered."""

import asyncio
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tqdm import tqdm

from tilewise.batch.inputs import Input
from tilewise.batch.ledger import Ledger
from tilewise.batch.options import AnswerArgs
from tilewise.batch.results import Results
from tilewise.batch.rows import Call, Json, Row
from tilewise.batch.settings import settings
from tilewise.engine_args import EngineArgs

_MOST_TEXT = 256 << 20  # in the rows that are under way


class Answerer(Protocol):
    """Once entered, it is ready. `answer` raises only if no row can be answered any more."""

    width: int  # how many rows at once keep it busy

    async def __aenter__(self) -> object: ...
    async def __aexit__(self, *_: object) -> None: ...
    async def answer(self, row: Row) -> Json: ...


Start = Callable[[EngineArgs, AnswerArgs, str], Answerer]  # the last is where relative paths start


@dataclass(frozen=True)
class Summary:
    total: int
    failed: int  # in this run or before
    answered_now: int


def run_job(
    source: Input, output: Path, engine: EngineArgs, args: AnswerArgs, start: Start, *, retry_failed: bool = False
) -> Summary:
    """No model is loaded until the input and the results so far have passed, nor if nothing is left to do."""
    for_calls = _holds_calls(source, args)
    with _scratch() as database, Results(output) as results:
        ledger, stamp = Ledger(source, database), settings(engine, args, for_calls=for_calls)
        ledger.compare(results, stamp, retry_failed=retry_failed)
        before = ledger.answered
        if before < ledger.total:
            asyncio.run(_work(start(engine, args, source.base), ledger, results, stamp))
        else:
            results.mend(drop_failed=ledger.retried > 0)
        results.sync()
    if ledger.answered < ledger.total:
        raise ValueError(f"{source.name} changed while the job ran; run the same command again")
    return Summary(ledger.total, ledger.failed, ledger.answered - before)


def _holds_calls(source: Input, args: AnswerArgs) -> bool:
    first = next(iter(source), None)
    if first is None:
        raise ValueError(f"{source.name} has no rows or images")
    if isinstance(first, Call) and (args.model_fields_set & {"prompt", "system_prompt", "json_schema"}):
        raise ValueError(
            f"{source.name} holds OpenAI requests, which bring their own messages and response_format; "
            "leave out --prompt, --system-prompt and --schema"
        )
    return isinstance(first, Call)


@contextmanager
def _scratch() -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect("")) as database:  # no name: a file that goes with the process
            yield database
    except sqlite3.OperationalError as error:
        raise OSError(f"the rows cannot be indexed: {error}; make room in $TMPDIR, and run this again") from None


async def _work(answerer: Answerer, ledger: Ledger, results: Results, stamp: Json) -> None:
    freed, running, text = asyncio.Event(), 0, 0

    async def answer(row: Row) -> None:
        nonlocal running, text
        result = await answerer.answer(row)
        results.append(row, result, stamp)
        ledger.answered += 1
        if "error" in result:
            ledger.failed += 1
            bar.set_postfix(failed=ledger.failed, refresh=False)
        bar.update()
        running, text = running - 1, text - row.length
        freed.set()

    async with answerer:
        results.mend(drop_failed=ledger.retried > 0)  # not sooner: a model that fails to load costs no error line
        pause = 0.2 if sys.stderr.isatty() else 10
        # Rows finish in bursts, so only the mean speed gives a steady time left.
        with tqdm(total=ledger.total, initial=ledger.answered, unit="row", smoothing=0, mininterval=pause) as bar:
            try:
                async with asyncio.TaskGroup() as group:
                    for row in ledger.open_rows():
                        while running >= answerer.width or text > _MOST_TEXT:
                            freed.clear()
                            await freed.wait()
                        running, text = running + 1, text + row.length
                        group.create_task(answer(row))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
