"""A stage for Ray Data's `map_batches`."""

import asyncio
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilewise.batch.options import AnswerArgs
from tilewise.batch.rows import Json, Question
from tilewise.batch.worker import Worker
from tilewise.engine_args import EngineArgs

_ANSWER_OPTIONS = {"schema", *AnswerArgs.model_fields}


class Stage:
    """One engine, which takes the fields of `AnswerArgs` and `EngineArgs`. Several threads may call it at once."""

    def __init__(self, *, image_column: str = "image", prompt_column: str = "prompt", **options: Any) -> None:
        self._image, self._prompt = image_column, prompt_column
        args = AnswerArgs(**{name: value for name, value in options.items() if name in _ANSWER_OPTIONS})
        engine = EngineArgs(**{name: value for name, value in options.items() if name not in _ANSWER_OPTIONS})
        self._worker, self._loop = Worker(engine, args, str(Path.cwd())), asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="tilewise-stage", daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._worker.__aenter__(), self._loop).result()

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Adds `text`, `finish_reason` and `error`. They are never null, so that all blocks have one schema."""
        if self._image not in batch:
            raise ValueError(f"image_column is {self._image!r}, but the columns are {list(batch)}")
        images = batch[self._image]
        rows = list(map(_row, images, batch.get(self._prompt, [None] * len(images))))
        results = asyncio.run_coroutine_threadsafe(self._answer(rows), self._loop).result()
        added = {name: [result.get(name, "") for result in results] for name in ("text", "finish_reason")}
        added["error"] = [result["error"]["message"] if "error" in result else "" for result in results]
        return {**batch, **{name: np.array(values, dtype=object) for name, values in added.items()}}

    async def _answer(self, rows: list[Question]) -> list[Json]:
        return await asyncio.gather(*map(self._worker.answer, rows))


def _row(cell: Any, prompt: object) -> Question:
    several = isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim in (1, 4))
    images = tuple(cell) if several else (cell,)
    return Question(id=0, place="", digest="", images=images, prompt=prompt if isinstance(prompt, str) else None)
