"""Attention for many queries at once, with no score ever stored beyond a small tile."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewise_kernels import cpu
from tilewise_kernels.llvm.compiler import kernel, listed
from tilewise_kernels.llvm.language import Code, Pointer, Value
from tilewise_kernels.llvm.queries import ROWS, Queries


def pays(dtype: torch.dtype, head_dim: int) -> bool:
    """torch's own attention is tuned for Intel's matrix units, and this has been tuned only on x86-64."""
    return head_dim % ROWS == 0 and cpu.is_x86() and not (dtype == torch.bfloat16 and cpu.has_amx())


def plan(runs: Sequence[Sequence[int]], heads: int, kv_heads: int, *, causal: bool) -> Tensor:
    """Cuts runs of queries small enough for every thread to have several pieces, and lists these after their count.

    A run or a piece is its first row, its tokens, its context, and where its keys begin among the rows or the tables.
    """
    # Each piece copies its context, so it should be long. 192 is a whole number of tiles for most groups.
    queries = sum(run[1] for run in runs) * heads // (4 * torch.get_num_threads())
    step = max(1, min(1024, max(256, queries // 192 * 192)) // (heads // kv_heads))
    pieces = [
        (row + at, min(step, tokens - at), context - causal * max(0, tokens - at - step), keys)
        for row, tokens, context, keys in runs
        for at in range(0, tokens, step)
    ]
    return listed(sorted(pieces, key=lambda piece: -piece[1] * piece[2]))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    pieces: Tensor,
    tables: Tensor | None = None,
    kind: type[Queries] = Queries,
) -> None:
    """`q` and `out` are [rows, heads, head_dim], and every last axis is contiguous.

    Without `tables`, `k` and `v` are [rows, kv_heads, head_dim] and attention is bidirectional. With them, they are
    [blocks, block_size, kv_heads, head_dim] and it is causal.
    """
    rows, heads, head_dim = q.shape
    block_size, blocks = (0, 0) if tables is None else (k.shape[1], tables.data_ptr())
    _flash(kind, q.dtype, heads, k.shape[-2], head_dim, block_size)(
        torch.get_num_threads() if len(pieces) > 1 else 1,
        rows,
        *(number for x in (q, k, v, out) for number in (x.data_ptr(), x.stride(0), x.stride(-3), x.stride(-2))),
        *(pieces.data_ptr(), blocks),
    )


class _Strided:
    def __init__(self, code: Code, dtype: torch.dtype) -> None:
        self.start, self.block, self.row, self.head = code.tensor(dtype), code.integer(), code.integer(), code.integer()

    def at(self, row: Value, head: Value) -> Pointer:
        return self.start + (row * self.row + head * self.head)


@kernel
def _flash(
    code: Code, kind: type[Queries], dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int, block_size: int
) -> None:
    q, k, v, out = (_Strided(code, dtype) for _ in range(4))
    pieces, tables, group = code.tensor(torch.int64), code.tensor(torch.int64), heads // kv_heads
    tile = kind(code, dtype, head_dim)

    for item in code.shared_range(pieces.load() * kv_heads):
        kv_head = item % kv_heads
        first_row, tokens, context, first_key = ((pieces + 1 + (item // kv_heads * 4 + at)).load() for at in range(4))

        def stored(x: _Strided, key: Value) -> Pointer:
            key = key.at_most(context - 1)  # padding repeats the last key: what follows it may be another's NaN
            if not block_size:
                return x.at(first_key + key, kv_head)
            return x.at(key % block_size, kv_head) + (tables + (first_key + key // block_size)).load() * x.block

        def place(x: _Strided, query: Value) -> tuple[Pointer, Value]:
            query = query.at_most(tokens * group - 1)
            seen = context - tokens + query // group + 1 if block_size else context
            return x.at(first_row + query // group, kv_head * group + query % group), seen

        with code.heap(tile.room(context) * 2) as memory:
            tile.pack(lambda key: stored(k, key), lambda key: stored(v, key), context, memory)
            for first in code.range(tokens * group, tile.width):
                tile.attend(lambda lane: place(q, first + lane))
                for lane in code.range((tokens * group - first).at_most(tile.width)):
                    place(out, first + lane)[0].store(tile.result(lane))
