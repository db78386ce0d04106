"""Bidirectional attention within the segments of a packed batch."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor


def packed_attention(q: Tensor, k: Tensor, v: Tensor, offsets: tuple[int, ...]) -> Tensor:
    out = q.new_empty(q.shape)
    for start, stop in pairwise(offsets):
        segment = (x[None, start:stop].transpose(1, 2) for x in (q, k, v))
        out[start:stop] = F.scaled_dot_product_attention(*segment)[0].transpose(0, 1)
    return out
