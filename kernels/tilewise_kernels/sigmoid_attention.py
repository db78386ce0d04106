"""Softmax attention over one long sequence on a CPU, as two oneDNN products with no pass between them.

Far below zero a sigmoid is an exponential: sigmoid(x) = exp(x) * (1 - sigmoid(x)). oneDNN cannot fuse an exponential
into a product, but it can fuse a sigmoid, so `sigmoid(q @ k.T - shift)` gives a softmax's weights, up to their sum,
straight from float32 accumulators. Scores are never rounded to bfloat16. Each row's sum shows whether its scores were
in the range where this holds, and rows that were not are computed again by torch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewise_kernels import cpu, onednn

# With this shift, a row of 1,024 scores is in range if its log-sum-exp is between about -14 and 54 (in float32, -8
# and 48).
_SHIFT = 60.0
_TOLERANCE = {torch.bfloat16: 2.0**-9, torch.float32: 2.0**-17}

# Below this many scores for one KV head, the calls cost more than they save.
_MIN_SCORES = 2**16
# A product takes at most this many rows and scores, so that its weights stay in the processor's cache.
_MAX_ROWS = 1024
_MAX_SCORES = 2**22
# Causal attention goes in shorter strides, because each skips the keys that come after it.
_MAX_CAUSAL_TOKENS = 256


def pays(device: torch.device, dtype: torch.dtype, scores: int) -> bool:
    """Whether this path beats torch's own on a sequence with `scores` scores for each KV head."""
    return scores >= _MIN_SCORES and onednn.supports(device, dtype) and not cpu.has_amx()


def attend(q: Tensor, k: Tensor, v: Tensor, out: Tensor, *, causal: bool) -> None:
    """Write one KV head's attention to `out`.

    `q` and `out` are [tokens, group, head_dim]; `k` and `v` are [context, head_dim]. If `causal`, the queries are the
    context's last tokens.
    """
    (tokens, group, head_dim), context = q.shape, len(k)
    stride = max(1, min(_MAX_ROWS, _MAX_SCORES // context) // group)
    if causal:
        stride = min(stride, _MAX_CAUSAL_TOKENS)
    q, k, v = q * head_dim**-0.5, k.contiguous(), v.contiguous()
    for first in range(0, tokens, stride):
        stop = min(first + stride, tokens)
        seen = context - tokens + stop if causal else context
        _attend_scaled(q[first:stop], k[:seen], v[:seen], out[first:stop], causal)


def _attend_scaled(q: Tensor, k: Tensor, v: Tensor, out: Tensor, causal: bool) -> None:
    tokens, context = len(q), len(k)
    weights = onednn.product(q, k, q.new_full((context,), -_SHIFT), onednn.SIGMOID)  # [tokens, group, context]
    if causal:
        weights[..., -tokens:].transpose(0, 1).tril_()
    sums = weights.sum(-1, keepdim=True)
    torch.div(onednn.product(weights, v.T), sums, out=out)

    # A weight's relative error is the weight itself, which the sum bounds; and each may lose `tiny` to underflow.
    tolerance = _TOLERANCE[q.dtype]
    in_range = sums.clamp(context * torch.finfo(q.dtype).tiny / tolerance, tolerance)
    if not torch.equal(sums, in_range):
        token, head, _ = (sums != in_range).nonzero(as_tuple=True)
        visible = torch.arange(context, device=q.device) <= context - tokens + token[:, None] if causal else None
        queries, keys, values = (x.float()[None, None] for x in (q[token, head], k, v))
        out[token, head] = F.scaled_dot_product_attention(queries, keys, values, visible, scale=1.0)[0, 0].to(q.dtype)
