"""Engines on a Ray cluster. Only the driver writes results, so a row that is sent again still gets one line."""

import asyncio
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from tilewise.batch.options import AnswerArgs
from tilewise.batch.rows import Json, Row
from tilewise.contract.errors import EngineDeadError
from tilewise.engine_args import EngineArgs
from tilewise.runner.ray_ranks import cpu_share, follow, join
from tilewise.server.errors import ApiError

logger = logging.getLogger(__name__)

_MOST_TRIES = 3  # for one row
_MOST_RESTARTS = 5  # of workers that answered nothing, one after another
_PLACING_SECONDS = 600  # long enough for an autoscaler to bring a machine


@dataclass(eq=False)
class _Errand:
    row: Row
    result: asyncio.Future[Json]
    tries: int = 0


@dataclass
class _Shift:
    """The life of one worker."""

    actor: Any
    held: set[_Errand] = field(default_factory=set)
    has_answered: bool = False
    # Last tries go one at a time, so that a row that kills workers does not take its neighbours with it.
    last_try: asyncio.Lock = field(default_factory=asyncio.Lock)


class RayPool:
    """An `Answerer`. Workers take rows from one queue, so a faster one takes more."""

    def __init__(self, engine: EngineArgs, args: AnswerArgs, base: str) -> None:
        self._ray = join()
        self._count, self._resources, own = _plan(self._ray, engine)
        self._arguments = (Path.cwd(), own, args, base)
        self._lanes = 2 * engine.max_num_seqs
        self.width = self._lanes * self._count
        self._queue: asyncio.Queue[_Errand] = asyncio.Queue()
        self._ready = asyncio.Event()
        self._failure: Exception | None = None
        self._waiting: set[asyncio.Future[Json]] = set()

    async def __aenter__(self) -> Self:
        self._keeping = asyncio.create_task(self._keep_all())
        await self._ready.wait()
        if self._failure:
            raise self._failure
        return self

    async def __aexit__(self, *_: object) -> None:
        self._keeping.cancel()
        await asyncio.wait([self._keeping])

    async def answer(self, row: Row) -> Json:
        if self._failure:
            raise self._failure
        result: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self._waiting.add(result)
        result.add_done_callback(self._waiting.discard)
        self._queue.put_nowait(_Errand(row, result))
        return await result

    async def _keep_all(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                places = [group.create_task(self._keep()) for _ in range(self._count)]
            self._failure = EngineDeadError(f"no Ray worker is left: {places[0].result()}; the same command resumes")
        except ExceptionGroup as errors:
            self._failure = errors.exceptions[0]
        self._ready.set()
        for result in self._waiting:
            if not result.done():
                result.set_exception(self._failure)

    async def _keep(self) -> str:
        """Keeps one worker running, and returns why it gave up."""
        ray, losses = self._ray, 0
        while losses < _MOST_RESTARTS:
            actor = ray.remote(_Actor).options(**self._resources, max_concurrency=self._lanes + 1).remote()
            shift = _Shift(actor)
            try:
                await asyncio.wait_for(actor.placed.remote(), _PLACING_SECONDS)
                await actor.start.remote(*self._arguments)
                self._ready.set()
                async with asyncio.TaskGroup() as group:
                    for _ in range(self._lanes):
                        group.create_task(self._serve(shift))
            except ray.exceptions.RayTaskError as error:  # it would fail to start anywhere
                raise EngineDeadError(f"a Ray worker failed to start: {error.cause}") from None
            except TimeoutError:
                reason = f"the cluster had no room for a worker in {_PLACING_SECONDS} s"
                logger.warning("%s", reason)
                return reason
            except (ray.exceptions.RayError, ExceptionGroup) as error:
                cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                reason = str(getattr(cause, "cause", None) or cause).partition("\n")[0]
                logger.warning("a Ray worker is lost, and its rows go to others: %s", reason)
                losses = 0 if shift.has_answered else losses + 1
                for errand in shift.held:
                    self._send_again(errand)
            finally:
                ray.kill(actor)
        return reason

    async def _serve(self, shift: _Shift) -> None:
        while True:
            errand = await self._queue.get()
            shift.held.add(errand)
            if is_last := errand.tries == _MOST_TRIES - 1:
                await shift.last_try.acquire()
            errand.tries += 1
            result = await shift.actor.answer.remote(errand.row)
            if is_last:  # after a loss it stays locked, so that no other is sent to the dead worker
                shift.last_try.release()
            shift.held.remove(errand)
            shift.has_answered = True
            if not errand.result.done():
                errand.result.set_result(result)

    def _send_again(self, errand: _Errand) -> None:
        if errand.tries < _MOST_TRIES:
            self._queue.put_nowait(errand)
        elif not errand.result.done():
            message = f"{errand.tries} workers were lost while they held this row; try it again with --retry-failed"
            errand.result.set_result(errand.row.failure(ApiError(503, message, code="worker_lost")))


class _Actor:
    async def placed(self) -> None:
        """Returns once Ray has found it room."""

    async def start(self, folder: Path, engine: EngineArgs, args: AnswerArgs, base: str) -> None:
        from tilewise.batch.worker import Worker  # the driver needs no torch

        follow(folder)
        self._worker = await Worker(engine, args, base).__aenter__()

    async def answer(self, row: Row) -> Json:
        return await self._worker.answer(row)


def _plan(ray: Any, engine: EngineArgs) -> tuple[int, Json, EngineArgs]:
    """How many workers there are, what each asks of Ray, and its engine's options."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    kind = "GPU" if engine.device == "cuda" or (engine.device == "auto" and any("GPU" in n for n in nodes)) else "CPU"
    sizes = [int(node[kind]) for node in nodes if node.get(kind, 0) >= 1]
    ranks = engine.tensor_parallel_size
    together = 1 if engine.distributed_executor_backend == "ray" else ranks  # the ranks on the worker's own node
    fitting = min(sum(size // together for size in sizes), sum(sizes) // ranks)
    if not fitting:
        raise ValueError(
            f"a worker needs {ranks} {kind}s, but the Ray nodes have {sizes or 'none'}; add nodes, lower "
            "tensor_parallel_size, or spread the ranks with distributed_executor_backend=ray"
        )
    usual = fitting if kind == "GPU" else min(fitting, max(1, len(sizes) * together // ranks))
    count = engine.data_parallel_size if "data_parallel_size" in engine.model_fields_set else usual
    own: Json = {"data_parallel_size": 1, "device": "cuda" if kind == "GPU" else "cpu"}
    if kind == "GPU":
        cpus = min(node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU")) * together
        return count, {"num_gpus": together, "num_cpus": cpus}, engine.model_copy(update=own)
    processes = count * ranks // together
    own["gpu_memory_utilization"] = engine.gpu_memory_utilization / -(-processes // len(sizes))
    return count, {"num_cpus": cpu_share(sizes, processes)}, engine.model_copy(update=own)
