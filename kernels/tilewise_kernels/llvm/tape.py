"""A CPU's counterpart of a CUDA graph: the calls of compiled kernels, recorded once and replayed without Python."""

import logging
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilewise_kernels.llvm.compiler import barrier, check, kernel, recording
from tilewise_kernels.llvm.language import Code

logger = logging.getLogger(__name__)

_FRAME = 32  # integers of one call: its counter, its arguments and, last, its kernel's address
_QUESTIONS = {"__get__", "__len__", "data_ptr", "numel", "stride"}
_VIEWS = {"chunk", "contiguous", "flatten", "split_with_sizes", "unflatten", "view"}


class NotRecordable(Exception):
    """The work needs more than compiled kernels."""


class Tape:
    """Work on rows, in which every kernel takes them all. A replay may have other inputs, with fewer rows."""

    def __init__(self, work: Callable[[], Tensor], inputs: Sequence[Tensor]) -> None:
        """No kernel runs. The tape keeps all tensors that its kernels read."""
        with recording() as calls, _Workspace() as self._workspace:
            self._result = work()
        self._calls = calls  # a kernel that two threads compiled at once may have no other owner
        self._frames = np.zeros((len(calls), _FRAME), np.int64)
        for frame, (called, arguments) in zip(self._frames, calls, strict=True):
            frame[1 : 1 + len(arguments)], frame[-1] = arguments, called.address
        if (self._frames[:, 1] != len(self._result)).any():
            raise NotRecordable("a kernel takes other rows than the result has")
        if any(((self._frames > x.data_ptr()) & (self._frames < x.data_ptr() + x.nbytes)).any() for x in inputs):
            raise NotRecordable("a kernel takes a part of an input")
        self._uses = [np.nonzero(self._frames == each.data_ptr()) for each in inputs]

    def replay(self, rows: int, inputs: Sequence[Tensor]) -> Tensor:
        """`inputs` are laid out as those that were recorded. The result is valid until the next replay."""
        frames = self._frames
        frames[:, :2] = 0, rows
        for uses, each in zip(self._uses, inputs, strict=True):
            frames[uses] = each.data_ptr()
        _replay()(torch.get_num_threads(), len(frames), frames.ctypes.data, barrier())
        check(int(frames[:, 0].max(initial=0)))
        return self._result[:rows]


class Tapes:
    """Work is recorded the second time that its key comes up, since a recording takes longer than a replay saves.

    Beyond `most` tapes, it takes the place only of one whose key has come up less than half as often.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._met: LRUCache[Hashable, float] = LRUCache(256)  # how often; minus infinity if it cannot be recorded
        self._tapes: dict[Hashable, Tape] = {}

    def get(self, key: Hashable, record: Callable[[], Tape]) -> Tape | None:
        self._met[key] = met = self._met.get(key, 0) + 1
        if key in self._tapes or met < 2:
            return self._tapes.get(key)
        rarest = min(self._tapes, key=self._count, default=None)
        full = len(self._tapes) == self._most
        if full and met <= 2 * self._count(rarest):
            return None
        try:
            self._tapes[key] = record()
        except NotRecordable as error:
            self._met[key] = -math.inf
            logger.debug("the work %s has no tape: %s", key, error)
            return None
        if full:
            del self._tapes[rarest]
        return self._tapes[key]

    def forget(self, key: Hashable) -> None:
        self._tapes.pop(key, None)
        self._met.pop(key, None)

    def _count(self, key: Hashable) -> float:
        return self._met.get(key, 0)


@kernel
def _replay(code: Code) -> None:
    frames, wait = code.tensor(torch.int64), code.integer()
    for frame in (frames + call * _FRAME for call in code.range(code.rows)):
        code.run((frame + (_FRAME - 1)).load(), frame)
        with code.when(wait > 0):
            code.run(wait)


class _Workspace(TorchFunctionMode):
    """Owns the memory that the work allocates, and refuses all that a replay would leave out."""

    def __init__(self) -> None:
        super().__init__()
        self._owned: dict[int, Tensor] = {}  # by address
        self._read: list[Tensor] = []
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)  # by bytes

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (Tensor.new_empty, torch.empty_like) and len(args) <= 2:
            return self._empty(args[1] if args[1:] else args[0].shape, kwargs.get("dtype", args[0].dtype))
        if function.__name__ not in _QUESTIONS | _VIEWS:
            raise NotRecordable(f"it calls {function.__name__}")
        if function is Tensor.data_ptr and args[0].untyped_storage().data_ptr() not in self._owned:
            self._read.append(args[0])
        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and result.data_ptr() != args[0].data_ptr():
            raise NotRecordable(f"its {function.__name__} makes a copy")
        return result

    def _empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory serves again once its tensor and all views of it are gone, so it stays in the processor's cache."""
        size = math.prod(shape) * dtype.itemsize
        free = self._free[size]
        if not free:
            free.append(torch.empty(size, dtype=torch.uint8, device="cpu"))
        memory = free.pop()
        self._owned[memory.data_ptr()] = memory
        lease = memory.numpy()
        weakref.finalize(lease, free.append, memory)
        return torch.from_numpy(lease).view(dtype).view(shape)
