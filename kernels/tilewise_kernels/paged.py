"""Causal attention over a paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewise_kernels.kv_cache import KVCache


@dataclass(frozen=True, slots=True)
class PagedBatch:
    slots: Tensor
    contexts: list[tuple[slice, Tensor, Tensor]]

    @classmethod
    def build(
        cls,
        cache: KVCache,
        query_heads: int,
        starts: Sequence[int],
        lengths: Sequence[int],
        tables: Sequence[Sequence[int]],
    ) -> Self:
        device, size, row = cache.keys[0].device, cache.block_size, 0
        written, contexts = [], []
        for start, length, table in zip(starts, lengths, tables, strict=True):
            positions = torch.arange(start + length, device=device)
            slots = torch.tensor(table, device=device)[positions // size] * size + positions % size
            written.append(slots[start:])
            contexts.append((slice(row, row + length), slots, positions[start:, None] >= positions))
            row += length
        return cls(torch.cat(written), contexts)


def paged_attention(q: Tensor, k: Tensor, v: Tensor, cache: KVCache, layer: int, batch: PagedBatch) -> Tensor:
    keys, values = cache.keys[layer], cache.values[layer]
    keys[batch.slots], values[batch.slots] = k, v
    out = q.new_empty(q.shape)
    for rows, slots, mask in batch.contexts:
        a, b, c = (x[None].transpose(1, 2) for x in (q[rows], keys[slots], values[slots]))
        out[rows] = F.scaled_dot_product_attention(a, b, c, mask, enable_gqa=True)[0].transpose(0, 1)
    return out
