"""Joining a Ray cluster, and running a model's ranks on it. Ray is imported only when it is asked for."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from tilewise.runner.ranks import Serve, Worker

_PLACING_SECONDS = 60


def join() -> Any:
    """Ray, connected. No cluster is started: a new one asks cloud metadata services where it runs."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise ValueError("Ray is not installed; run `pip install '.[ray]'` in Tilewise's source folder") from None
    if not ray.is_initialized():
        try:
            ray.init(address=os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.WARNING)
        except ConnectionError:
            raise ValueError(
                "no Ray cluster answers; set RAY_ADDRESS, or start one with `ray start --head --disable-usage-stats`"
            ) from None
    return ray


def address() -> str:
    """This machine's, as the cluster knows it."""
    return join().util.get_node_ip_address()


def follow(folder: Path) -> None:
    """On a worker, makes relative paths mean what they do to the driver, if this machine has its folder."""
    if folder.is_dir():
        os.chdir(folder)


def cpu_share(sizes: Sequence[int], processes: int) -> int:
    """The most cores for each, with which all the processes fit on nodes of these sizes."""
    fits = (share for share in range(max(sizes), 0, -1) if sum(size // share for size in sizes) >= processes)
    return next(fits, 1)


def launch(device: torch.device, ranks: Sequence[Serve]) -> list[Worker]:
    """GPU ranks fill this node first, where the links are fastest. CPU ranks go to the other nodes first."""
    import torch

    ray, count = join(), len(ranks) + 1
    kind, here = "GPU" if device.type == "cuda" else "CPU", ray.get_runtime_context().get_node_id()
    sizes = {node["NodeID"]: int(node["Resources"].get(kind, 0)) for node in ray.nodes() if node["Alive"]}
    sizes = {node: size for node, size in sizes.items() if size}
    if (total := sum(sizes.values()) + (here not in sizes)) < count:
        raise ValueError(
            f"tensor_parallel_size={count}, but the Ray cluster has {total} {kind}s; lower it or add nodes"
        )
    if kind == "GPU":
        resources, nodes = {"num_gpus": 1, "num_cpus": 0}, [here]
    else:
        # Ranks wait for one another, so more cores than rank 0 has would be idle.
        share = min(cpu_share(list(sizes.values()), count - (here not in sizes)), torch.get_num_threads())
        resources = {"num_cpus": share}
        nodes = sorted(sizes, key=lambda node: node == here)

    actors: list[Any] = []
    idle: list[Any] = []  # Ray cannot be asked for a certain GPU, so the actor that gets rank 0's only holds it
    try:
        while len(actors) < len(ranks):
            strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                nodes[len(actors) % len(nodes)], soft=True, _spill_on_unavailable=True
            )
            actors.append(ray.remote(_Actor).options(**resources, scheduling_strategy=strategy).remote())
            place = ray.get(actors[-1].place.remote(), timeout=_PLACING_SECONDS)
            if kind == "GPU" and place == (here, [_gpu_id(device)]):
                idle.append(actors.pop())
    except BaseException as error:
        for actor in actors + idle:
            ray.kill(actor)
        if isinstance(error, ray.exceptions.GetTimeoutError):
            raise ValueError(
                f"tensor_parallel_size={count}, but Ray found no free {kind} for rank {len(actors)} "
                f"in {_PLACING_SECONDS} s; stop other work on the cluster or add nodes"
            ) from None
        raise
    return [_Rank(ray, actor, idle, serve, device.type) for actor, serve in zip(actors, ranks, strict=True)]


def _gpu_id(device: torch.device) -> str:
    """As Ray names it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[device.index].strip() if visible else str(device.index)


class _Actor:
    """Ray ends it with the process that made it, and never restarts it."""

    def place(self) -> tuple[str, list[str]]:
        context = join().get_runtime_context()
        return context.get_node_id(), context.get_accelerator_ids()["GPU"]

    def run(self, serve: Serve, folder: Path, device_type: str) -> None:
        import torch

        follow(folder)
        serve(address(), torch.device("cuda", 0) if device_type == "cuda" else torch.device("cpu"))


class _Rank:
    def __init__(self, ray: Any, actor: Any, idle: Sequence[Any], serve: Serve, device_type: str) -> None:
        self._ray, self._actors = ray, [actor, *idle]
        self._call = actor.run.remote(serve, Path.cwd(), device_type)
        self._end = self._call.future()

    def ended(self) -> str | None:
        if not self._end.done():
            return None
        error = self._end.exception()
        if isinstance(error, self._ray.exceptions.RayTaskError):
            return f"failed with {type(error.cause).__name__}: {error.cause}"
        return "exited" if error is None else "was killed, or its node was lost"

    def kill(self) -> None:
        if self._ray.is_initialized():  # or else the actors are gone, and this call would start a cluster
            for actor in self._actors:
                self._ray.kill(actor)
