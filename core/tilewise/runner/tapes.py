"""Replaying a CPU's decoder, where calling the kernels from Python would take up to a quarter of a step."""

from functools import partial

import torch
from torch import Tensor

import tilewise_kernels as kernels
from tilewise.layers.decoder import Decoder, ImageRows

_SIZES = [2**power for power in range(10)]  # of tokens; beyond them, Python's part of a step is small


class DecoderTapes:
    """A tape serves the steps of up to its size whose tokens all have its adapter, or none."""

    def __init__(self, decoder: Decoder, cache: kernels.KVCache, heads: int) -> None:
        self._decoder, self._cache, self._heads = decoder, cache, heads
        self._tapes = kernels.Tapes(2 * len(_SIZES))

    def run(
        self, ids: Tensor, positions: Tensor, images: ImageRows | None, batch: kernels.PagedBatch, adapter: bytes | None
    ) -> Tensor | None:
        """The decoder's states, or None if no tape can serve this step."""
        size = 1 << (len(ids) - 1).bit_length()
        if size not in _SIZES or not batch.tensors or self._decoder.later_rows(images):
            return None
        tape = self._tapes.get((adapter, size), partial(self._record, size, positions.shape[1]))
        return tape.replay(len(ids), _inputs(*self._decoder.embed(ids, positions, images), batch)) if tape else None

    def forget(self, adapter: bytes) -> None:
        """Its tapes would keep its weights."""
        for size in _SIZES:
            self._tapes.forget((adapter, size))

    def _record(self, size: int, axes: int) -> kernels.Tape:
        zeros = torch.zeros(size, axes, dtype=torch.int64, device="cpu")
        x, rotation = self._decoder.embed(zeros[:, 0], zeros, None)
        batch = kernels.PagedBatch.build(self._cache, self._heads, [0] * size, [1] * size, [[0]] * size)
        work = partial(self._decoder.transform, x, rotation, self._cache, batch)
        return kernels.Tape(work, _inputs(x, rotation, batch))


def _inputs(x: Tensor, rotation: kernels.Rotation, batch: kernels.PagedBatch) -> list[Tensor]:
    return [x, rotation.cos, rotation.sin, *batch.tensors]
