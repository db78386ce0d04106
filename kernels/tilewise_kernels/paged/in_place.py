"""The CPU path for decoding, which reads the cache where it lies, one token to a span.

`embedding_bag` adds up weighted rows of a table. With values as the rows and probabilities as the weights, that is
attention's second product. With a block's transposed keys as the rows and a query as the weights, it is the first.
"""

import math

import numpy as np
import torch
from torch import Tensor

from tilewise_kernels.paged.groups import Group, Span
from tilewise_kernels.paged.path import Attend, Path

# Each token reads its context anew, so for a longer span it is cheaper to gather the context once.
MAX_LENGTH = 16


class InPlace(Path):
    def groups(self, spans: list[Span]) -> list[Group]:
        def cost(length: int, context: int) -> int:
            # Each index gets a weight; a score gets a probability besides.
            return 3 * self.prepared_bytes(length, context)

        return self._group_by_cost((token for span in spans for token in span.split(1)), cost)

    def prepare(self, group: Group) -> Attend:
        cache, heads, blocks = self.cache, np.arange(self.query_heads)[:, None], group.tables.shape[1]
        size, head_dim, kv_heads, width = cache.block_size, cache.head_dim, cache.kv_heads, blocks * cache.block_size
        index: type[np.signedinteger] = np.int32 if cache.blocks * kv_heads * max(size, head_dim) < 2**31 else np.int64
        kv_head = (heads // (self.query_heads // kv_heads)).astype(index)

        # A bag of keys for each span, query head and block; a bag of values for each span and query head.
        first_rows = (group.tables.astype(index)[:, None] * kv_heads + kv_head) * head_dim
        key_bags = _Bags(torch.from_numpy(first_rows[..., None] + np.arange(head_dim, dtype=index)), size)
        block, offset = group.slots(width)
        first_rows = (block * (kv_heads * size) + offset).astype(index)
        value_bags = _Bags(torch.from_numpy(first_rows[:, None] + kv_head * size), head_dim)

        span, position = np.nonzero(np.arange(width) >= group.contexts[:, None])
        padding = torch.from_numpy((span * self.query_heads + heads) * width + position).view(-1)
        # Multiplying by this also repeats a query for each block, in float32.
        scale = torch.full((blocks, 1), head_dim**-0.5, dtype=torch.float32, device=cache.device)
        rows = torch.from_numpy(group.first_rows)
        count = len(group)

        def attend(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            if q.shape[0] != count:
                q = q.index_select(0, rows)
            scores = key_bags.sum(keys, q.unsqueeze(2) * scale)
            # Filled, not added to: the scores of slots outside a context may be NaN.
            probabilities = scores.view(-1).index_fill_(0, padding, -math.inf).view(-1, width).softmax(-1)
            return value_bags.sum(values, probabilities.type_as(values)).view_as(q)

        return attend

    def prepared_bytes(self, length: int, context: int) -> int:
        size = self.cache.block_size
        return 4 * self.query_heads * -(-context // size) * (self.cache.head_dim + 2 * size)


class _Bags:
    """Sets of rows, [..., rows in a set], in a layer's memory seen as a table with `width` columns."""

    def __init__(self, rows: Tensor, width: int) -> None:
        self.rows, self.width = rows.view(-1), width
        self.offsets = torch.arange(0, rows.numel() + 1, rows.shape[-1], dtype=rows.dtype, device=rows.device)

    def sum(self, stored: Tensor, weights: Tensor) -> Tensor:
        table = stored.as_strided((stored.numel() // self.width, self.width), (self.width, 1))
        return torch.embedding_bag(
            table, self.rows, self.offsets, per_sample_weights=weights.reshape(-1), include_last_offset=True
        )[0]
