"""CUDA's side of capturing a graph."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tilewise.collector import collector_paused
from tilewise.runner.host_data import NotCapturable

_WAITED = "called a synchronizing CUDA operation"  # torch's warning
_rehearsing = threading.Lock()  # a rehearsal changes settings of the whole process


class Recorder:
    """Its graphs share one pool of memory, so what one leaves there is valid only until another is replayed.

    The pool dies with its last graph and must not be named again, so drop the recorder with its graphs.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._pool = device, torch.cuda.graph_pool_handle()
        # Graphs of one stream share cuBLAS's workspace, which torch frees when any of them dies. So each recorder
        # takes a stream of its own, and runs nothing on it outside a capture, which keeps the workspace in the pool.
        self._stream = torch.cuda.Stream(device)

    def free_bytes(self) -> int:
        """The driver's count, because a graph also takes memory that torch does not see."""
        return torch.cuda.mem_get_info(self.device)[0]

    @contextmanager
    def rehearse(self) -> Iterator[None]:
        """Work that waits for the device raises here. In a capture it would leave torch in an unknown state.

        torch's "error" mode would also raise in other threads, such as one that takes a request's embeddings off a GPU.
        """
        with _rehearsing, warnings.catch_warnings():
            thread, show, before = threading.current_thread(), warnings.showwarning, torch.cuda.get_sync_debug_mode()

            def refuse_waits(message: Warning | str, *details: Any, **named: Any) -> None:
                if _WAITED not in str(message):
                    show(message, *details, **named)
                elif threading.current_thread() is thread:
                    raise NotCapturable("it waits for the device")

            warnings.showwarning = refuse_waits
            warnings.filterwarnings("always", _WAITED)
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(before)

    @contextmanager
    def capture(self) -> Iterator[Callable[[], Any]]:
        """Records the work inside without running it, and gives what replays it on the current stream.

        `torch.cuda.graph` would wait for the device and empty both allocators' caches, in the middle of serving.
        """
        graph, stream = torch.cuda.CUDAGraph(), self._stream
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
