"""Attention for one token at a time, which reads the KV cache where it lies."""

import math

import torch
from torch import Tensor

from tilewise_kernels.llvm.compiler import kernel, target
from tilewise_kernels.llvm.functions import exp2
from tilewise_kernels.llvm.language import Code, Pointer, Value, Variable


def attend(q: Tensor, keys: Tensor, values: Tensor, out: Tensor, tokens: Tensor, tables: Tensor, threads: int) -> None:
    """`tokens` is [tokens, 3]: each one's row, its context, and where its blocks begin in `tables`.

    `q` and `out` are [rows, heads, head_dim], and contiguous. `keys` and `values` are a layer of `KVCache`.
    """
    _decode(q.dtype, q.shape[1], *keys.shape[1:])(
        threads,
        *(q.data_ptr(), keys.data_ptr(), values.data_ptr(), out.data_ptr()),
        *(tokens.data_ptr(), tokens.shape[0], tables.data_ptr()),
    )


@kernel
def _decode(code: Code, dtype: torch.dtype, heads: int, block_size: int, kv_heads: int, head_dim: int) -> None:
    q, keys, values, out = (code.tensor(dtype) for _ in range(4))
    tokens, count, tables = code.tensor(torch.int64), code.integer(), code.tensor(torch.int64)
    # As many heads of a group go together as have room in half the registers, and they read each key once.
    group, room = heads // kv_heads, target().lanes * target().registers // 2
    together = max(size for size in range(1, group + 1) if group % size == 0 and (size == 1 or size * head_dim <= room))
    scores = [code.buffer(block_size) for _ in range(together)]

    # Tokens vary fastest, so that those with a common prefix find its keys in the processor's cache.
    for item in code.shared_range(count * (heads // together)):
        head = item // count * together
        row, context, first_block = ((tokens + (item % count * 3 + at)).load() for at in range(3))
        queries = [(q + (row * heads + head + at) * head_dim).load(head_dim) for at in range(together)]
        queries = [query * (head_dim**-0.5 * math.log2(math.e)) for query in queries]
        peaks = [Variable(code.constant(-3e38)) for _ in queries]
        totals = [Variable(code.constant(0, lanes=block_size)) for _ in queries]
        sums = [Variable(code.constant(0, lanes=head_dim)) for _ in queries]

        def block_at(position: Value) -> Value:
            block = (tables + (first_block + position.at_most(context - 1) // block_size)).load()
            return (block * kv_heads + head // group) * (block_size * head_dim)

        for first in code.range(context, block_size):
            here, following, length = (
                block_at(first),
                block_at(first + block_size),
                (context - first).at_most(block_size),
            )
            for own in scores:
                own.store(code.constant(-math.inf, lanes=block_size))
            for at in code.range(length):
                key = (keys + (here + at * head_dim)).load(head_dim)
                _prefetch(keys + (following + at * head_dim), head_dim)
                for query, own in zip(queries, scores, strict=True):
                    (own + at).store((query * key).sum())
            for own, peak, total, weighed in zip(scores, peaks, totals, sums, strict=True):
                top = peak.get().at_least(own.load(block_size).max())
                decay, weights = exp2(peak.get() - top, torch.float32), exp2(own.load(block_size) - top, torch.float32)
                own.store(weights)
                peak.set(top)
                total.set(total.get() * decay + weights)
                weighed.set(weighed.get() * decay)
            for at in code.range(length):
                value = (values + (here + at * head_dim)).load(head_dim)
                _prefetch(values + (following + at * head_dim), head_dim)
                for own, weighed in zip(scores, sums, strict=True):
                    weighed.set(weighed.get() + value * (own + at).load())
        for offset, (total, weighed) in enumerate(zip(totals, sums, strict=True)):
            (out + (row * heads + head + offset) * head_dim).store(weighed.get() / total.get().sum())


def _prefetch(row: Pointer, length: int) -> None:
    """Blocks lie anywhere, so the processor cannot guess the next."""
    for at in range(0, length, 64 // row.dtype.itemsize):
        (row + at).prefetch()
