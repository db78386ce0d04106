"""A step's plan, and the attention that follows it in each layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tilewise_kernels import work
from tilewise_kernels.dispatch import kernel, takes_triton
from tilewise_kernels.kv_cache import KVCache
from tilewise_kernels.llvm import compiler
from tilewise_kernels.llvm.rows import rotate_and_store
from tilewise_kernels.llvm.step import Step
from tilewise_kernels.paged.gathered import Attend, Gathered
from tilewise_kernels.paged.groups import Group, Span
from tilewise_kernels.rotary import Rotation, rotate
from tilewise_kernels.transfer import upload

# The bytes that one group may use while it runs, and that all groups' indices and masks may hold between layers.
_WORKSPACE = 128 * 2**20
_PREPARED = 64 * 2**20


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """Where a step's tokens go in the cache, and how their attention is shared out."""

    slots: tuple[Tensor, ...]  # each row's block, and its offset there
    groups: list[tuple[Tensor, Attend]]  # some rows, and what computes them
    step: work.Step | None = None  # in place of the groups, on the Triton path
    compiled: Step | None = None  # the rows that are in no group, on the CPU path

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """All that is read of the plan, if compiled CPU kernels take every row. Otherwise it is empty."""
        return (*self.slots, *self.compiled.tensors) if self.compiled and not self.groups else ()

    @classmethod
    def build(
        cls,
        cache: KVCache,
        query_heads: int,
        starts: Sequence[int],
        lengths: Sequence[int],
        tables: Sequence[Sequence[int]],
        into: Tensor | None = None,
    ) -> Self:
        """Plan a step in which sequence `i` brings `lengths[i]` tokens from position `starts[i]` on.

        The batch's rows are those tokens, in that order. `tables[i]` lists the sequence's blocks. The Triton
        path writes its plan to `into`, int32, if that is given; a captured graph reads it there.
        """
        size = cache.block_size
        for number, (start, length, table) in enumerate(zip(starts, lengths, tables, strict=True)):
            if start + length > len(table) * size:
                raise ValueError(
                    f"sequence {number}: {start + length} tokens, but its {len(table)} blocks hold {len(table) * size};"
                    " give it more blocks"
                )
        if takes_triton(cache.device) and _kernel("paged_attention", cache, query_heads):
            step, rows = work.plan_step(cache, query_heads, starts, lengths, tables, into), sum(lengths)
            return cls((step.plan[:rows], step.plan[rows : 2 * rows]), [], step)

        slots: list[int] = []
        spans: list[Span] = []
        for start, length, table in zip(starts, lengths, tables, strict=True):
            if length:
                spans.append(Span(len(slots), length, start + length, table))
                slots += [table[position // size] * size + position % size for position in range(start, start + length)]
        compiled = Step(cache, query_heads, spans) if compiler.takes(cache.keys[0]) else None

        groups: list[tuple[Tensor, Attend]] = []
        path, room = Gathered(cache, query_heads, _WORKSPACE), _PREPARED
        for group in path.groups(compiled.left if compiled else spans):
            room -= len(group) * path.prepared_bytes(group.length, group.context)
            attend = path.prepare(group) if room >= 0 else partial(_prepare_and_attend, path, group)
            groups.append((upload(torch.from_numpy(group.rows()), cache.device), attend))
        places = np.divmod(np.array(slots, np.int64), size)
        return cls(tuple(upload(torch.from_numpy(part), cache.device) for part in places), groups, None, compiled)


def paged_attention(q: Tensor, k: Tensor, v: Tensor, cache: KVCache, layer: int, batch: PagedBatch) -> Tensor:
    """Store `k` and `v`, [rows, kv_heads, head_dim], then attend causally with `q`, [rows, heads, head_dim]."""
    cache.keys[layer].index_put_(batch.slots, k)
    cache.values[layer].index_put_(batch.slots, v)
    return _attend(q.contiguous() if batch.compiled else q, cache, layer, batch)


def rotate_and_attend(
    qk: Tensor, v: Tensor, rotation: Rotation, cache: KVCache, layer: int, batch: PagedBatch
) -> Tensor:
    """`rotate` the queries and keys, [rows, heads + kv_heads, head_dim], then `paged_attention`."""
    heads = qk.shape[1] - cache.kv_heads
    if batch.step and (fused := _kernel("rotate_and_store", cache, heads)):
        q = fused(qk, rotation, v, cache.keys[layer], cache.values[layer], batch.step.plan)
        return _attend(q, cache, layer, batch)
    alike = qk.dtype == v.dtype == rotation.cos.dtype == cache.dtype
    if batch.compiled and alike and qk.stride()[1:] == v.stride()[1:] == (cache.head_dim, 1):
        turn = (rotation.cos, rotation.sin)
        q = rotate_and_store(qk, v, turn, cache.keys[layer], cache.values[layer], batch.slots)
        return _attend(q, cache, layer, batch)
    q, k = rotate(qk, rotation).split_with_sizes((heads, cache.kv_heads), 1)
    return paged_attention(q, k, v, cache, layer, batch)


def _kernel(name: str, cache: KVCache, heads: int) -> Callable[..., Tensor] | None:
    return kernel(name, cache.device, cache.dtype, heads, cache.kv_heads, cache.head_dim, cache.block_size)


def _attend(q: Tensor, cache: KVCache, layer: int, batch: PagedBatch) -> Tensor:
    keys, values = cache.keys[layer], cache.values[layer]
    if batch.step:
        planned = _kernel("paged_attention", cache, q.shape[1])
        assert planned, "only a kernel that passed its trial is planned for"
        return planned(q, keys, values, batch.step)
    out = q.new_empty(q.shape)
    if batch.compiled:
        batch.compiled.attend(q, keys, values, out)
    for rows, attend in batch.groups:
        out.index_copy_(0, rows, attend(q, keys, values))
    return out


def _prepare_and_attend(path: Gathered, group: Group, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return path.prepare(group)(q, keys, values)
