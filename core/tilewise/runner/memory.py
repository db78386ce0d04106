"""How much memory there is, and how much a piece of work takes."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch

_MOST_HOLES = 2**25  # bytes; a trim costs the next step its page faults
_CGROUP_FILES = {  # by controller: the limit, the usage, and the part of it that the kernel can reclaim
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def usable(device: torch.device, utilization: float) -> int:
    """The bytes that the engine may still take."""
    if device.type == "cpu":
        return int(utilization * min([psutil.virtual_memory().available, *container_room(Path("/"))]))
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return int(min(free * utilization, utilization * total - torch.cuda.memory_reserved(device)))


def graph_budget(device: torch.device) -> int:
    """The bytes that the decoder's graphs may take, and the vision tower's as many again."""
    return min(2**30, torch.cuda.mem_get_info(device)[1] // 64) if device.type == "cuda" else 2**30


def container_room(root: Path) -> Iterator[int]:
    """What each control group around this process has left, in versions 1 and 2. psutil sees only the host."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, reclaimable = _CGROUP_FILES[controller]
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controller / each for each in (group, *group.parents)):
            if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text().strip()) != "max":
                stat = folder / "memory.stat"
                sizes = dict(row.split() for row in stat.read_text().splitlines()) if stat.exists() else {}
                used = int((folder / usage_file).read_text()) - sum(int(sizes.get(name, 0)) for name in reclaimable)
                yield int(limit) - used


class Heap:
    """Has glibc keep the memory that a step needs again, and give back the holes that none can use.

    A small object that a cache keeps may lie just after a large tensor. The hole that this leaves is too small for an
    aligned tensor of the same size, so the process would grow by one for each cached tile.
    """

    def __init__(self) -> None:
        # glibc gives large blocks back at once, but raises its idea of large to any that it has seen freed.
        torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
        self._trim, self._process = getattr(ctypes.CDLL(None), "malloc_trim", None), psutil.Process()
        self._needed: int | None = 0  # what the process held after the first work since it was trimmed

    def after_work(self) -> None:
        held = self._process.memory_info().rss
        if self._needed is None:
            self._needed = held
        elif self._trim and held > self._needed + _MOST_HOLES:
            self._trim(0)
            self._needed = None


def peak_during(device: torch.device, work: Callable[[], None]) -> int:
    """The most bytes that `work` held at once."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_reserved(device)
        work()
        return torch.cuda.max_memory_reserved(device) - before

    process, done = psutil.Process(), threading.Event()
    peak = before = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return peak - before
