"""Attention, cut on the host into items of work for the Triton kernel. Each item runs once for every KV head.

A query is one token in one of the heads that share a KV head. An item is some queries of one sequence and a range of
its keys: (the sequence's first row, its new tokens, the first query, its context, where its block table or its keys
begin, the first key, the end of the keys).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tilewise_kernels.kv_cache import KVCache
from tilewise_kernels.transfer import upload

FIELDS = 7
KEYS = 64  # that the kernel takes at a time
_PROGRAMS = 512  # about four for each multiprocessor of an H100

_Integers = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Step:
    """All that the kernels read of a step, in one upload. The ranges say where in it each record begins.

    If every sequence brings one token, they depend on the number of sequences alone, so a graph can be replayed.
    """

    plan: Tensor  # int32: each row's block, each row's offset, the records, then the block tables
    prefill: range
    decode: range
    merges: range  # (a decoding row, its first item, the end of its items)


def queries_per_item(dtype: torch.dtype, head_dim: int) -> int:
    return 128 if dtype.itemsize == 2 and head_dim <= 128 else 32


def decode_plan_size(cache: KVCache, sequences: int, context: int) -> int:
    """The longest plan of a step in which each sequence brings one token."""
    return sequences * (5 + context // cache.block_size + 1) + FIELDS * _decode_items(cache, sequences)


def plan_step(
    cache: KVCache,
    query_heads: int,
    starts: Sequence[int],
    lengths: Sequence[int],
    tables: Sequence[Sequence[int]],
    into: Tensor | None,
) -> Step:
    start, length = np.array(starts, np.int64), np.array(lengths, np.int64)
    context, first_row = start + length, _firsts(length)
    used = -(-context // cache.block_size)
    blocks = np.fromiter(chain.from_iterable(t[:n] for t, n in zip(tables, used.tolist(), strict=True)), np.int64)
    table = _firsts(used)
    owner, token = _spread(length)
    block, offset = np.divmod(start[owner] + token, cache.block_size)
    slots = [blocks[table[owner] + block], offset]

    group, queries = query_heads // cache.kv_heads, queries_per_item(cache.dtype, cache.head_dim)
    owner, index = _spread(np.where(length > 1, -(-length * group // queries), 0))
    end = start[owner] + np.minimum(length[owner], ((index + 1) * queries - 1) // group + 1)
    fields = [first_row[owner], length[owner], index * queries, context[owner], table[owner], 0 * end, end]
    prefill = np.stack(fields, 1)[np.argsort(-end, kind="stable")]  # the longest first, so that none ends alone

    decode, merges = _split(cache, *(values[length == 1] for values in (first_row, context, table)))
    first_prefill = 2 * len(offset)
    first_decode = first_prefill + prefill.size
    first_merge = first_decode + decode.size
    first_table = first_merge + merges.size
    prefill[:, 4] += first_table
    decode[:, 4] += first_table
    plan = np.concatenate([*slots, prefill, decode, merges, blocks], axis=None, dtype=np.int32)
    return Step(
        upload(torch.from_numpy(plan), cache.device, into),
        range(first_prefill, first_decode, FIELDS),
        range(first_decode, first_merge, FIELDS),
        range(first_merge, first_table, 3),
    )


def segment_items(offsets: Sequence[int], queries: int) -> NDArray[np.int32]:
    """For bidirectional attention within each segment of a packed batch."""
    bounds = np.array(offsets, np.int64)
    owner, index = _spread(-(-np.diff(bounds) // queries))
    first, length = bounds[owner], np.diff(bounds)[owner]
    return np.stack([first, length, index * queries, length, first, 0 * first, length], 1, dtype=np.int32).ravel()


def _split(cache: KVCache, row: _Integers, context: _Integers, table: _Integers) -> tuple[_Integers, _Integers]:
    """Cuts contexts into parts of like size, so that one stream fills the device and a long one delays no other."""
    items = np.zeros((_decode_items(cache, len(row)), FIELDS), np.int64)  # those left empty end at once
    longest = max(KEYS, -(-int(context.sum()) // max(1, len(items) - len(row))))
    share = -(-context // (-(-context // longest) * KEYS)) * KEYS
    parts = -(-context // share)
    owner, index = _spread(parts)
    begin = index * share[owner]
    end = np.minimum(begin + share[owner], context[owner])
    items[: len(owner)] = np.stack([row[owner], 0 * end + 1, 0 * end, context[owner], table[owner], begin, end], 1)
    return items, np.stack([row, _firsts(parts), parts.cumsum()], 1)


def _decode_items(cache: KVCache, sequences: int) -> int:
    return sequences and 2 * sequences + -(-_PROGRAMS // cache.kv_heads)


def _firsts(counts: _Integers) -> _Integers:
    return counts.cumsum() - counts


def _spread(counts: _Integers) -> tuple[_Integers, _Integers]:
    """For each of `counts.sum()` things: whose it is, and which of theirs."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - _firsts(counts)[owner]
