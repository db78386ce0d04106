"""Replaying a CPU's decoding steps, where calling the kernels from Python would take a quarter of the time."""

import logging

import torch
from torch import Tensor

import tilewise_kernels as kernels
from tilewise.layers.decoder import Decoder

logger = logging.getLogger(__name__)

_MOST_TOKENS = 64  # beyond that, Python's part of a step is small


class DecodeTapes:
    """A tape for each power of two serves the steps of up to that many tokens."""

    def __init__(self, decoder: Decoder, cache: kernels.KVCache, heads: int) -> None:
        self._decoder, self._cache, self._heads = decoder, cache, heads
        self._tapes: dict[int, kernels.Tape | None] = {}

    def run(self, ids: Tensor, positions: Tensor, batch: kernels.PagedBatch) -> Tensor | None:
        """The decoder's states, or None if no tape can serve this step."""
        size = 1 << (len(ids) - 1).bit_length()
        if size > _MOST_TOKENS or not batch.by_token:
            return None
        if size not in self._tapes:
            self._tapes[size] = self._record(size, positions.shape[1])
        if (tape := self._tapes[size]) is None:
            return None
        return tape.replay(len(ids), _inputs(*self._decoder.embed(ids, positions), batch))

    def _record(self, size: int, axes: int) -> kernels.Tape | None:
        zeros = torch.zeros(size, axes, dtype=torch.int64, device="cpu")
        x, rotation = self._decoder.embed(zeros[:, 0], zeros)
        batch = kernels.PagedBatch.build(self._cache, self._heads, [0] * size, [1] * size, [[0]] * size)
        try:
            return kernels.Tape(
                lambda: self._decoder.transform(x, rotation, self._cache, batch), _inputs(x, rotation, batch)
            )
        except kernels.NotRecordable as error:
            logger.debug("steps of %d tokens have no tape: %s", size, error)
            return None


def _inputs(x: Tensor, rotation: kernels.Rotation, batch: kernels.PagedBatch) -> list[Tensor]:
    return [x, rotation.cos, rotation.sin, *batch.by_token]
