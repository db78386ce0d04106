"""Several engines on one machine, each in a process of its own. Intake stays in the caller's."""

import os
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import astuple, replace
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle
import torch

from tilewise.child import Child
from tilewise.contract.errors import EngineDeadError, RequestError
from tilewise.engine.engine import is_last
from tilewise.engine.startup import open_model
from tilewise.engine.stats import Stats
from tilewise.engine_args import EngineArgs
from tilewise.hosts.host import Deliver, Host
from tilewise.hosts.thread import EngineThread
from tilewise.intake.request import Request
from tilewise.outputs import Logprob, RequestOutput
from tilewise.plugins import Hooks, registry
from tilewise.runner.device import choose_device

_AFFINITY = 8  # how many more requests a replica may have and still get those whose first image it may have cached


class Replicas(Host):
    """If one replica is lost, all stop: whoever restarts the program gets its full capacity back."""

    def __init__(self, args: EngineArgs) -> None:
        super().__init__()
        self._children: list[Child] = []
        self._connections: list[Connection] = []
        self._outbox: SimpleQueue[tuple[int, str, Request | None] | None] = SimpleQueue()
        self._placed: dict[str, tuple[int, Request]] = {}
        self._scores: dict[str, list[dict[int, Logprob] | None]] = {}  # of prompts; a replica sends them once
        self._loads: Counter[int] = Counter()
        self._stats = [Stats()] * args.data_parallel_size
        try:
            *_, self.intake = open_model(args)
            for index in range(args.data_parallel_size):
                self._launch(args, index)
            self.intake.context = min(self._started(index) for index in range(args.data_parallel_size))
        except BaseException:
            self.stop()
            raise
        for loop in (self._write, self._read):
            threading.Thread(target=loop, name="tilewise-replicas", daemon=True).start()

    def stats(self) -> Stats:
        total = Stats(*map(sum, zip(*map(astuple, self._stats), strict=True)))
        return replace(total, seconds_in_step=max(stats.seconds_in_step for stats in self._stats))

    def stop(self) -> None:
        self._die("the engine has been shut down")
        self._outbox.put(None)
        for child in self._children:
            child.kill()

    def _launch(self, args: EngineArgs, index: int) -> None:
        count, ranks = args.data_parallel_size, args.tensor_parallel_size
        own = args.model_copy(
            update={"data_parallel_size": 1, "seed": None if args.seed is None else args.seed + index}
        )
        environment = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count))}
        if choose_device(args.device).type == "cpu":
            own = own.model_copy(update={"gpu_memory_utilization": args.gpu_memory_utilization / count})
        elif count * ranks > (gpus := torch.cuda.device_count()):
            raise ValueError(f"{count} replicas of {ranks} ranks need {count * ranks} GPUs, but there are {gpus}")
        else:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible[index * ranks : (index + 1) * ranks])
        ours, theirs = Pipe()
        with theirs:
            serve = partial(_serve, own, registry().in_process, theirs.fileno())
            self._children.append(Child(serve, environment, [theirs.fileno()]))
        self._connections.append(ours)

    def _started(self, index: int) -> int:
        """Waits for a replica, and returns the context that fits its memory."""
        try:
            context, self._stats[index] = self._connections[index].recv()
        except EOFError:
            context = "it ended without a word"
        if isinstance(context, str):
            raise EngineDeadError(f"replica {index} failed to start: {context}")
        return context

    def _send_request(self, request_id: str, request: Request) -> None:
        index = min(range(len(self._children)), key=self._loads.__getitem__)
        if request.images:
            usual = int.from_bytes(request.images[0].image.key) % len(self._children)
            index = (
                usual if self._loads[usual] <= min(2 * self._loads[index], self._loads[index] + _AFFINITY) else index
            )
        self._placed[request_id] = (index, request)
        self._loads[index] += 1
        self._outbox.put((index, request_id, request))

    def _send_abort(self, request_id: str) -> None:
        if request_id in self._placed:
            self._outbox.put((self._placed[request_id][0], request_id, None))

    def _write(self) -> None:
        while message := self._outbox.get():
            index, request_id, request = message
            try:
                # A grammar's state cannot travel, so the replica compiles it again.
                data = cloudpickle.dumps((request_id, request and replace(request, guide=None)))
            except Exception as error:
                self._finish(request_id, RequestError.wrap(error))
            else:
                with suppress(OSError):  # the reader reports the loss
                    self._connections[index].send_bytes(data)

    def _read(self) -> None:
        while not self.dead:
            for connection in wait(self._connections):
                index = self._connections.index(connection)  # type: ignore[arg-type]
                try:
                    results, self._stats[index] = self._connections[index].recv()
                except (EOFError, OSError):
                    self._die(f"replica {index} is lost")
                    self.stop()
                    return
                for request_id, result in results:
                    self._finish(request_id, result)

    def _finish(self, request_id: str, result: Any) -> None:
        with self._lock:
            index, request = self._placed[request_id]
            if isinstance(result, RequestOutput):
                result.prompt, result.prompt_token_ids = request.prompt, request.tokens
                if result.prompt_logprobs:
                    self._scores[request_id] = result.prompt_logprobs
                result.prompt_logprobs = self._scores.get(request_id)
            if is_last(result):
                del self._placed[request_id]
                self._scores.pop(request_id, None)
                self._loads[index] -= 1
            self._deliver(request_id, result)


def _serve(args: EngineArgs, hooks: Hooks, fd: int) -> None:
    connection = Connection(fd)
    try:
        registry().adopt(hooks)
        host = EngineThread(args)
    except Exception as error:
        connection.send((f"{type(error).__name__}: {error}", Stats()))
        return
    connection.send((host.intake.context, host.stats()))
    results: SimpleQueue[tuple[str, Any]] = SimpleQueue()
    threading.Thread(target=_take_requests, args=(connection, host, results), daemon=True).start()
    while not host.dead:
        batch = []
        with suppress(Empty):
            batch.append(results.get(timeout=0.5))
            while True:
                batch.append(results.get_nowait())
        if not host.dead:
            connection.send((batch, host.stats()))


def _take_requests(connection: Connection, host: Host, results: SimpleQueue[tuple[str, Any]]) -> None:
    try:
        while True:
            request_id, request = connection.recv()
            if request is None:
                host.abort(request_id)
                continue
            if form := request.params.structured_outputs:
                request = replace(request, guide=host.intake.grammars.compile(form))
            host.add(request_id, request, _slimmed(request_id, results))
    except (EOFError, ConnectionError, EngineDeadError):
        pass
    finally:
        host.stop()


def _slimmed(request_id: str, results: SimpleQueue[tuple[str, Any]]) -> Deliver:
    """Leaves out what the caller has already, which would otherwise travel with every token."""
    scored = False

    def deliver(result: object) -> None:
        nonlocal scored
        if isinstance(result, RequestOutput):
            # The prompt's scores are whole when its first answer begins.
            due = not scored and any(completion.index == 0 for completion in result.outputs)
            scores, scored = result.prompt_logprobs if due else None, scored or due
            result = replace(result, prompt=None, prompt_token_ids=[], prompt_logprobs=scores)
        results.put((request_id, result))

    return deliver
