"""The plain path, for any device: gather a group's contexts from the cache and give them to torch's attention."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tilewise_kernels import cpu
from tilewise_kernels.kv_cache import KVCache
from tilewise_kernels.paged.groups import Group, Indices, Span, group_spans
from tilewise_kernels.transfer import upload

# From a batch's queries and a layer's keys and values to the results of one group's rows.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

# Torch computes the scores that a mask hides, so a long span goes in pieces, each without the keys that follow it.
_MAX_LENGTH = 512
# CUDA's attention copies a mask whose rows are not a multiple of this.
_MASK_ALIGNMENT = 16


@dataclass(frozen=True)
class Gathered:
    cache: KVCache
    query_heads: int
    workspace: int  # the bytes that one group may use

    def groups(self, spans: list[Span]) -> list[Group]:
        """Share out the tokens of `spans` among groups that fit the workspace."""

        def pieces(span: Span) -> list[Span]:
            fitting = self.workspace // 4 // self._query_bytes(1, span.context)
            return list(span.split(min(max(fitting, 1), _MAX_LENGTH)))

        def cost(length: int, context: int) -> int:
            return self._query_bytes(length, context) + self.cache.kv_heads * self._head_bytes(context)

        # Padding is worth as many bytes as the device gets through in the time that one more group's calls take.
        slack = 2**19 if self.cache.device.type == "cpu" else 2**26
        grouped = group_spans((piece for span in spans for piece in pieces(span)), cost, self.workspace, slack)
        return [Group(members, self.cache.block_size) for members in grouped]

    def prepare(self, group: Group) -> Attend:
        """Do the part of a group's work that is the same in every layer."""
        kv_heads, dtype, width = self.cache.kv_heads, self._dtype, _aligned(group.context)
        slots, tokens = (tuple(map(self._upload, pair)) for pair in (group.slots(width), group.tokens()))
        index = np.minimum(np.arange(group.length), group.lengths[:, None] - 1)
        rows = self._upload(group.first_rows[:, None] + index)

        # The query heads that share a KV head count as more rows, since not every back end takes grouped queries.
        positions = self._upload((index + (group.contexts - group.lengths)[:, None]).repeat(self._sharing, 1))
        hidden = torch.arange(width, device=self.cache.device) > positions[:, None, :, None]
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)

        # One context can outgrow the workspace by itself, and then its heads take turns.
        at_once = max(1, self.workspace // (len(group) * self._head_bytes(group.context)))
        turns = [slice(first, first + at_once) for first in range(0, kv_heads, at_once)]

        def gather(stored: Tensor, heads: slice) -> Tensor:
            return stored[:, :, heads][slots].to(dtype).transpose(1, 2)

        def attend(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            # [spans, kv_heads, length * sharing, head_dim]
            queries = q[rows].unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3).to(dtype)
            out = q.new_empty(queries.shape)
            for heads in turns:
                out[:, heads] = F.scaled_dot_product_attention(
                    queries[:, heads], gather(keys, heads), gather(values, heads), mask
                )
            return out.unflatten(2, (group.length, -1)).transpose(1, 2)[tokens].flatten(1, 2)

        return attend

    def prepared_bytes(self, length: int, context: int) -> int:
        """What `prepare` holds on to, for each span of a group."""
        return _aligned(context) * (length * self._sharing * self._dtype.itemsize + 16)

    @cached_property
    def _dtype(self) -> torch.dtype:
        # Without AMX, torch's half-precision attention on a CPU is no faster, and far slower for a few queries.
        return torch.float32 if self.cache.device.type == "cpu" and not cpu.has_amx() else self.cache.dtype

    @property
    def _sharing(self) -> int:
        return self.query_heads // self.cache.kv_heads

    def _upload(self, indices: Indices) -> Tensor:
        return upload(torch.from_numpy(indices), self.cache.device)

    def _query_bytes(self, length: int, context: int) -> int:
        """A span's mask, and the copies of its queries and results."""
        copies = 4 * length * self.query_heads * self.cache.head_dim * self._dtype.itemsize
        return self.prepared_bytes(length, context) + copies

    def _head_bytes(self, context: int) -> int:
        """One head's keys and values, and one of them again while its type is converted."""
        return _aligned(context) * self.cache.head_dim * (2 * self._dtype.itemsize + 2)


def _aligned(context: int) -> int:
    return -(-context // _MASK_ALIGNMENT) * _MASK_ALIGNMENT
