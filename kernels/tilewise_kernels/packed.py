"""Bidirectional attention within the segments of a packed batch."""

from itertools import groupby, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewise_kernels.dispatch import INTERPRETED, kernel
from tilewise_kernels.llvm import compiler, flash
from tilewise_kernels.llvm.queries import Queries
from tilewise_kernels.llvm.rounded_queries import FixedQueries, RoundedQueries


def packed_attention(q: Tensor, k: Tensor, v: Tensor, offsets: tuple[int, ...], *, int8: bool = False) -> Tensor:
    """Attend within each segment, `offsets[i]:offsets[i + 1]`. All tensors are [tokens, heads, head_dim].

    `int8` allows its products to be rounded to 8 bits, which a CPU with VNNI or AVX2 does.
    """
    if (q.is_cuda or INTERPRETED) and (fused := kernel("packed_attention", q.device, q.dtype, *q.shape[1:])):
        return fused(q, k, v, offsets)
    out = q.new_empty(q.shape)
    segments = [(start, end - start) for start, end in pairwise(offsets) if end > start]
    if segments and _suits_flash(q, k, v) and offsets[0] >= 0 and max(offsets) <= len(q):
        runs = [(start, length, length, start) for start, length in segments]
        flash.attend(q, k, v, out, flash.plan(runs, q.shape[1], q.shape[1], causal=False), kind=_arithmetic(q, int8))
        return out
    for length, equal in groupby(segments, key=lambda segment: segment[1]):
        starts = [start for start, _ in equal]
        rows = slice(starts[0], starts[-1] + length)
        *inputs, target = (x[rows].unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v, out))
        target.copy_(F.scaled_dot_product_attention(*inputs))
    return out


def _arithmetic(q: Tensor, int8: bool) -> type[Queries]:
    if int8 and compiler.multiplies_bytes():
        return RoundedQueries
    return FixedQueries if q.dtype == torch.bfloat16 and compiler.has_avx2_registers() else Queries


def _suits_flash(q: Tensor, k: Tensor, v: Tensor) -> bool:
    alike = all(x.shape == q.shape and x.dtype == q.dtype and x.stride(2) == 1 for x in (q, k, v))
    return alike and compiler.takes(q) and flash.pays(q.dtype, q.shape[2])
