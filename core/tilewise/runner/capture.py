"""CUDA's side of capturing a graph."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from tilewise.runner.memory import collector_paused


class Recorder:
    """Its graphs share one pool of memory, so what one leaves there is valid only until another is replayed.

    The pool dies with its last graph and must not be named again, so drop the recorder with its graphs.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._pool = device, torch.cuda.graph_pool_handle()

    def free_bytes(self) -> int:
        """The driver's count, because a graph also takes memory that torch does not see."""
        return torch.cuda.mem_get_info(self.device)[0]

    @contextmanager
    def rehearse(self) -> Iterator[None]:
        """Work that waits for the device raises here. In a capture it would leave torch in an unknown state."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    @contextmanager
    def capture(self) -> Iterator[Callable[[], Any]]:
        """Records the work inside without running it, and gives what replays it on the current stream.

        `torch.cuda.graph` would wait for the device and empty both allocators' caches, in the middle of serving.
        """
        graph, stream = torch.cuda.CUDAGraph(), _side_stream(self.device)
        with collector_paused():  # a collected graph or pinned tensor makes calls that a capture forbids
            stream.wait_stream(torch.cuda.current_stream(self.device))
            with torch.cuda.stream(stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    yield graph.replay
                finally:
                    graph.capture_end()
            torch.cuda.current_stream(self.device).wait_stream(stream)


def recorder(device: torch.device) -> Recorder | None:
    return Recorder(device) if device.type == "cuda" else None


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured. cuBLAS makes its workspaces for this one now, outside any pool."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        x = torch.ones(16, 16, dtype=torch.float16, device=device)
        F.linear(F.linear(x, x), x, x[0])
    return stream
