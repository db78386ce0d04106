"""A step's attention over the paged cache: which kernel takes which tokens."""

from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from tilewise_kernels.kv_cache import KVCache
from tilewise_kernels.llvm import decode, flash
from tilewise_kernels.llvm.compiler import listed, threads_for
from tilewise_kernels.paged.groups import Span

# A tile of `flash` costs as much, however few of its lanes are used, as this many queries do in `decode`.
_FEW_QUERIES = 36


class Step:
    def __init__(self, cache: KVCache, heads: int, spans: Sequence[Span]) -> None:
        self.left: list[Span] = []  # for the plain path, which is the faster one for long spans on some processors
        self._flash = flash.pays(cache.dtype, cache.head_dim)
        tables = [span.table[: -(-span.context // cache.block_size)] for span in spans]
        blocks = np.fromiter(chain.from_iterable(tables), np.int64)
        if blocks.size and not 0 <= blocks.min() <= blocks.max() < cache.blocks:
            raise ValueError(f"the tables hold blocks {blocks.min()} to {blocks.max()}, but there are {cache.blocks}")
        tokens: list[tuple[int, int, int]] = []
        runs: list[tuple[int, int, int, int]] = []
        for span, first in zip(spans, accumulate(map(len, tables), initial=0), strict=False):
            row, length, context, _ = span
            if length == 1 or length * heads <= _FEW_QUERIES * cache.kv_heads:
                tokens += [(row + at, context - length + at + 1, first) for at in range(length)]
            elif self._flash:
                runs.append((row, length, context, first))
            else:
                self.left.append(span)
        self.tensors = (listed(tokens), flash.plan(runs, heads, cache.kv_heads, causal=True), torch.from_numpy(blocks))
        self._threads = threads_for(sum(context for _, context, _ in tokens) * cache.kv_heads * cache.head_dim)

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
        """Fills the rows of `out` that are not `left`. Both it and `q` are contiguous.

        A kernel is called even if it has no token, so that one step's tape serves any other.
        """
        tokens, pieces, tables = self.tensors
        decode.attend(q, keys, values, out, tokens, tables, self._threads)
        if self._flash:
            flash.attend(q, keys, values, out, pieces, tables)
