"""Starting the other ranks of a model, commanding them, and noticing their loss. Rank 0 is the caller's process."""

import signal
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

from tilewise.child import Child
from tilewise.contract.errors import EngineDeadError
from tilewise.engine_args import EngineArgs
from tilewise.plugins import Hooks, registry
from tilewise.runner.device import make_current
from tilewise.runner.group import Group
from tilewise.runner.shard import Shard

Serve = Callable[[str, torch.device], None]  # runs a rank, given the address of its machine and its device

_LOOPBACK = "127.0.0.1"
_PATIENCE = timedelta(minutes=30)  # for the slowest rank to read its weights


class Worker(Protocol):
    def ended(self) -> str | None: ...
    def kill(self) -> None: ...


class Ranks:
    """The workers load their shards while the caller loads its own, between the constructor and `connect`."""

    def __init__(self, args: EngineArgs, context: int, device: torch.device) -> None:
        count, self._device = args.tensor_parallel_size, device
        self.group = Group(0, count)
        self._workers: list[Worker] = []
        self._lost: list[str] = []
        self.close = weakref.finalize(self, _stop, self._workers, torch.get_num_threads() if count > 1 else None)
        if count == 1:
            return
        self._address, launch = _LOOPBACK, partial(_launch_here, device)
        if args.distributed_executor_backend == "ray":
            from tilewise.runner import ray_ranks

            self._address, launch = ray_ranks.address(), partial(ray_ranks.launch, device)
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((self._address, 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            self._address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        hooks = registry().in_process
        self._workers += launch(
            [partial(_serve, args, context, hooks, index, (self._address, port)) for index in range(1, count)]
        )

    def connect(self) -> None:
        if not self._workers:
            return
        while not self._all_loaded():
            time.sleep(0.05)
        self._store.set("connect", "")
        try:
            self.group.connect(self._store, self._address, self._device)
        except RuntimeError as error:
            raise EngineDeadError(f"the ranks could not connect: {_first_ended(self._workers) or error}") from error
        threading.Thread(target=_watch, args=(self._workers, self.group, self._lost), daemon=True).start()

    def call(
        self, local: Callable[..., Any], *arguments: Any, each: Sequence[Any] = (), only: Sequence[Any] = ()
    ) -> Any:
        """Calls a method of `Shard` on every rank. `each` has a first argument per rank; `only` is for rank 0."""
        own = (*each[:1], *arguments, *only)
        if self.group.count == 1:
            return local(*own)
        self.check()
        with _uninterrupted():
            try:
                for index in range(1, self.group.count):
                    self.group.send_object((local.__name__, (*each[index : index + 1], *arguments)), index)
                return local(*own)
            except Exception as error:  # the ranks are out of step, and there is no way back
                time.sleep(0.5)  # for the watcher to name a rank that died
                self._lost.append(f"{type(error).__name__}: {error}")
                self.close()
                raise EngineDeadError(self._lost[0]) from error

    def check(self) -> None:
        if self._lost:
            raise EngineDeadError(self._lost[0])
        if not self.close.alive:
            raise EngineDeadError("the engine has been shut down")

    def _all_loaded(self) -> bool:
        """A rank may also end after it has loaded, and gloo would wait minutes for it."""
        ended = _first_ended(self._workers)  # asked first, so that the reason that it left is in the store
        loaded = [index for index in range(1, self.group.count) if self._store.check([f"loaded/{index}"])]
        for index in loaded:
            if failure := self._store.get(f"loaded/{index}").decode():
                raise EngineDeadError(f"rank {index} failed to load: {failure}")
        if ended:
            raise EngineDeadError(f"{ended} while loading")
        return len(loaded) == self.group.count - 1


def _launch_here(device: torch.device, ranks: Sequence[Serve]) -> list[Worker]:
    count = len(ranks) + 1
    devices = [device] * count
    if device.type == "cuda":
        if count > torch.cuda.device_count():
            raise ValueError(f"tensor_parallel_size={count}, but there are {torch.cuda.device_count()} GPUs")
        devices = [torch.device("cuda", (device.index + index) % torch.cuda.device_count()) for index in range(count)]
    threads = max(1, torch.get_num_threads() // count)
    if device.type == "cpu":
        torch.set_num_threads(threads)
    environment = {"OMP_NUM_THREADS": str(threads)}
    return [Child(partial(serve, _LOOPBACK, own), environment) for serve, own in zip(ranks, devices[1:], strict=True)]


def _serve(
    args: EngineArgs,
    context: int,
    hooks: Hooks,
    index: int,
    store_at: tuple[str, int],
    address: str,
    device: torch.device,
) -> None:
    store, group = dist.TCPStore(*store_at, timeout=_PATIENCE), Group(index, args.tensor_parallel_size)
    try:
        make_current(device)
        registry().adopt(hooks)
        checkpoint = args.checkpoint()
        shard = Shard(checkpoint, registry().claim(checkpoint), args, context, device, group)
    except Exception as error:
        store.set(f"loaded/{index}", f"{type(error).__name__}: {error}")
        raise
    store.set(f"loaded/{index}", "")
    store.wait(["connect"])
    group.connect(store, address, device)
    while True:
        try:
            method, arguments = group.receive_object(0)
        except RuntimeError:  # rank 0 has gone
            return
        getattr(shard, method)(*arguments)


def _first_ended(workers: Sequence[Worker]) -> str | None:
    """Ranks that lose another exit by themselves, so one that was killed is the cause."""
    ended = [f"rank {index} {how}" for index, worker in enumerate(workers, 1) if (how := worker.ended())]
    return min(ended, key=lambda text: "killed" not in text, default=None)


def _watch(workers: list[Worker], group: Group, lost: list[str]) -> None:
    while workers and not (ended := _first_ended(list(workers))):
        time.sleep(0.1)
    lost.append(ended if workers and ended else "the engine has been shut down")
    group.abort()
    _stop(workers, None)


def _stop(workers: list[Worker], threads: int | None) -> None:
    stopping, workers[:] = list(workers), []
    for worker in stopping:
        worker.kill()
    if threads:
        torch.set_num_threads(threads)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the ranks have finished a call together."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)
