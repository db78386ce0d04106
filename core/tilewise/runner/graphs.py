"""Replaying small steps as CUDA graphs, where launching their kernels one by one takes longer than running them."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray
from torch import Tensor, nn

import tilewise_kernels as kernels
from tilewise.contract.jagged import Jagged, Tiles
from tilewise.contract.spec import VisionModel
from tilewise.runner.capture import Recorder
from tilewise.runner.host_data import HostData, NotCapturable

logger = logging.getLogger(__name__)

_MOST_SEQUENCES = 512
_MOST_PATCHES = 4200  # four tiles of InternVL or a whole one of Pixtral; beyond that the device is the slower side
_REMEMBERED = 1024  # shapes that have no graph yet


def bucket(sequences: int) -> int:
    """A power of two up to 16, and then a multiple of 16."""
    return 1 << (sequences - 1).bit_length() if sequences <= 16 else -(-sequences // 16) * 16


@dataclass(frozen=True)
class _Graph:
    replay: Callable[[], Any]
    result: Jagged
    constants: HostData  # the graph reads them


class Graphs:
    """Work runs eagerly the first `patience` times that its key comes up, and is then captured.

    So the start costs nothing, kernels are compiled and tried before any capture, and a rare shape gets no graph.
    Capturing ends once `budget` bytes are taken, or at the first work that cannot be captured.
    """

    def __init__(self, name: str, recorder: Recorder, budget: int, patience: int) -> None:
        self._name, self._recorder, self._room, self._patience = name, recorder, budget, patience
        self._graphs: dict[Hashable, _Graph] = {}
        self._runs: LRUCache[Hashable, int] = LRUCache(_REMEMBERED)

    def run(self, key: Hashable, work: Callable[[], Jagged]) -> Jagged:
        """Under one key, `work` must read the same tensors, and be safe to repeat."""
        if graph := self._graphs.get(key):
            graph.replay()
            return graph.result.with_values(graph.result.values.clone())
        result = work()
        self._runs[key] = runs = self._runs.get(key, 0) + 1
        # A request's NaN would fail the comparison, through no fault of the graph's.
        if runs > self._patience and self._room > 0 and result.values.isfinite().all():
            try:
                self._graphs[key] = self._capture(work, result.values)
            except Exception as error:
                self._room = 0
                logger.warning("no more CUDA graphs are captured for the %s: %r", self._name, error)
        return result

    def _capture(self, work: Callable[[], Jagged], expected: Tensor) -> _Graph:
        recorder, constants = self._recorder, HostData(self._recorder.device)
        free = recorder.free_bytes()
        with recorder.rehearse(), constants:
            work()
        constants.freeze()
        with recorder.capture() as replay, constants:
            result = work()
        replay()
        self._room -= max(0, free - recorder.free_bytes())
        if not kernels.agree(result.values, expected):
            raise NotCapturable("a replay differs from the eager run")
        return _Graph(replay, result, constants)


class DecodeGraphs:
    """Steps in which each sequence brings one token, padded to a bucket. Padding lives in the cache's last block."""

    def __init__(
        self,
        recorder: Recorder,
        budget: int,
        decoder: nn.Module,
        cache: kernels.KVCache,
        *,
        heads: int,
        axes: int,
        context: int,
    ) -> None:
        self._graphs = Graphs("decoder", recorder, budget, patience=1)
        self._decoder, self._cache, self._heads = decoder, cache, heads
        self._ids = torch.zeros(_MOST_SEQUENCES, dtype=torch.int64, device=cache.device)
        self._positions = self._ids.new_zeros(_MOST_SEQUENCES, axes)
        self._plan = self._ids.new_zeros(kernels.decode_plan_size(cache, _MOST_SEQUENCES, context), dtype=torch.int32)

    def run(
        self, ids: Tensor, positions: NDArray[np.int64], starts: Sequence[int], tables: Sequence[Sequence[int]]
    ) -> Tensor | None:
        """The decoder's states, or None if no graph can serve this step."""
        count, cache = len(starts), self._cache
        size = bucket(count)
        if size > _MOST_SEQUENCES:
            return None
        starts, tables = [*starts, *[0] * (size - count)], [*tables, *[[cache.blocks - 1]] * (size - count)]
        batch = kernels.PagedBatch.build(cache, self._heads, starts, [1] * size, tables, self._plan)
        if batch.step is None:  # the plain path's launches depend on the contexts
            return None
        self._ids[:count] = ids
        # Padding rows race for one slot. With unlike tokens, a replay would differ from the run that checks it.
        self._ids[count:size].zero_()
        kernels.upload(torch.from_numpy(positions), cache.device, self._positions)

        def work() -> Jagged:
            return Jagged(self._decoder(self._ids[:size], self._positions[:size], None, cache, batch), (0, size))

        return self._graphs.run(size, work).values[:count]


class VisionGraphs:
    """A graph for each sequence of tile shapes that keeps coming. Where tiles have one size, that is their number."""

    def __init__(self, recorder: Recorder, budget: int, vision: VisionModel[Any]) -> None:
        self._graphs, self._vision = Graphs("vision tower", recorder, budget, patience=2), vision
        self._patches: Tensor | None = None

    def run(self, tiles: Tiles) -> Jagged:
        count, width = tiles.values.shape
        if count > _MOST_PATCHES:
            return self._vision.encode(tiles)
        if self._patches is None:
            self._patches = tiles.values.new_empty(_MOST_PATCHES, width)
        fixed = Tiles(self._patches[:count].copy_(tiles.values), tiles.offsets, tiles.grids)
        return self._graphs.run(tiles.grids, lambda: self._vision.encode(fixed))
