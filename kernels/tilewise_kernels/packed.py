"""Bidirectional attention within the segments of a packed batch."""

from itertools import groupby, pairwise

import torch.nn.functional as F
from torch import Tensor

from tilewise_kernels import sigmoid_attention
from tilewise_kernels.dispatch import INTERPRETED, kernel


def packed_attention(q: Tensor, k: Tensor, v: Tensor, offsets: tuple[int, ...]) -> Tensor:
    """Attend within each segment, `offsets[i]:offsets[i + 1]`. All tensors are [tokens, heads, head_dim]."""
    if (q.is_cuda or INTERPRETED) and (fused := kernel("packed_attention", q.device, q.dtype, *q.shape[1:])):
        return fused(q, k, v, offsets)
    out = q.new_empty(q.shape)
    for length, run in groupby((segment for segment in pairwise(offsets) if _length(segment)), key=_length):
        segments = list(run)
        rows = slice(segments[0][0], segments[-1][1])
        attend = _attend_by_head if sigmoid_attention.pays(q.device, q.dtype, length**2) else _attend_plain
        attend(*(x[rows].unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v, out)))
    return out


def _length(segment: tuple[int, int]) -> int:
    return segment[1] - segment[0]


def _attend_plain(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:  # each [segments, heads, length, head_dim]
    out.copy_(F.scaled_dot_product_attention(q, k, v))


def _attend_by_head(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    for segment in zip(q.unsqueeze(3), k, v, out.unsqueeze(3), strict=True):
        for head in zip(*segment, strict=True):
            sigmoid_attention.attend(*head, causal=False)
