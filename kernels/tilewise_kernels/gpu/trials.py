"""Each kernel's launcher, and a small, fixed use of its operation that `dispatch` runs with and without it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilewise_kernels as kernels
from tilewise_kernels import activations
from tilewise_kernels.gpu import attention, elementwise, quantized, sampling
from tilewise_kernels.quantized import Coding, QuantizedMatrix
from tilewise_kernels.quantized.portable import Plain


def _noise(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def _rms_norm(device: torch.device, dtype: torch.dtype, width: int) -> Tensor:
    noise = _noise(device, dtype)
    return kernels.rms_norm(noise(3, width), noise(width), 0.1)


def _add_rms_norm(device: torch.device, dtype: torch.dtype, width: int) -> Tensor:
    noise = _noise(device, dtype)
    return torch.cat(kernels.add_rms_norm(noise(3, width), noise(3, width), noise(width), 0.1))


def _activate(device: torch.device, dtype: torch.dtype, width: int, activation: str, gated: bool) -> Tensor:
    return (kernels.gated_activation if gated else activations.activate)(_noise(device, dtype)(3, width), activation)


def _rotate(device: torch.device, dtype: torch.dtype, heads: int, head_dim: int) -> Tensor:
    noise = _noise(device, dtype)
    return kernels.rotate(noise(3, heads, head_dim), kernels.rotation(noise(3, head_dim // 2).float(), dtype))


def _patchify(device: torch.device, dtype: torch.dtype, side: int) -> Tensor:
    noise = _noise(device, torch.float32)
    tile = (noise(2 * side + 1, 3 * side + 2, 3) * 64 + 128).clamp(0, 255).byte()
    return kernels.patchify(tile, side, noise(3) / 64, noise(3), dtype)


def _quantized(
    device: torch.device, dtype: torch.dtype, coding: Coding, scale_dtype: torch.dtype, group: int
) -> Tensor:
    generator, noise, groups = torch.Generator().manual_seed(0), _noise(device, dtype), torch.arange(2 * group) // group
    codes = torch.randint(2**coding.bits, (80, 2 * group + 2), dtype=torch.uint8, generator=generator)
    codes, zeros = (codes & 0xBF if coding.floating else codes).tensor_split([2 * group], dim=1)
    scales = torch.randn(80, 2, generator=generator).div(256).to(scale_dtype)
    layer = Plain(QuantizedMatrix(coding, codes, scales, zeros * coding.integer, groups), None, device)
    return torch.cat([layer(noise(rows, 2 * group)) for rows in (3, 17, 65)])  # one for each program


def _cutoff(device: torch.device, dtype: torch.dtype, vocabulary: int) -> Tensor:
    logits = 4 * _noise(device, dtype)(2, vocabulary)
    weights = (logits - logits.amax(1, keepdim=True)).exp()
    floor, top_k, top_p = (
        torch.tensor(pair, device=device)[:, None] for pair in ([0, 1e-3], [min(9, vocabulary), vocabulary], [1, 0.8])
    )
    return weights.where(weights >= kernels.cutoff(weights, floor, top_k, top_p), 0).sqrt()


def _packed(device: torch.device, dtype: torch.dtype, heads: int, head_dim: int) -> Tensor:
    q, k, v = _noise(device, dtype)(140, 3, heads, head_dim).unbind(1)
    return kernels.packed_attention(q, k, v, (0, 1, 135, 140))


def _filled_cache(device: torch.device, dtype: torch.dtype, kv_heads: int, head_dim: int, size: int) -> kernels.KVCache:
    cache = kernels.KVCache(1, 2 * math.ceil(150 / size), size, kv_heads, head_dim, dtype, device)
    noise = _noise(device, dtype)
    for stored in (*cache.keys, *cache.values):
        stored.copy_(noise(*stored.shape))
    return cache


def _step(
    rotated: bool, device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int, size: int
) -> Tensor:
    """A sequence that decodes over a split context, and one that prefills over a prefix."""
    cache, noise = _filled_cache(device, dtype, kv_heads, head_dim, size), _noise(device, dtype)
    tables = [range(cache.blocks - 1, 0, -2), range(0, cache.blocks, 2)]
    batch = kernels.PagedBatch.build(cache, heads, [140, 70], [1, 9], tables)
    qk, v = noise(10, heads + 2 * kv_heads, head_dim).split([heads + kv_heads, kv_heads], 1)
    if not rotated:
        return kernels.paged_attention(qk[:, :heads], qk[:, heads:], v, cache, 0, batch)
    out = kernels.rotate_and_attend(qk, v, kernels.rotation(noise(10, head_dim // 2).float(), dtype), cache, 0, batch)
    return torch.cat([out, cache.keys[0][batch.slots], cache.values[0][batch.slots]], 1)


TRIALS: dict[str, tuple[Callable[..., Any], Callable[..., Tensor]]] = {
    "rms_norm": (elementwise.rms_norm, _rms_norm),
    "add_rms_norm": (elementwise.add_rms_norm, _add_rms_norm),
    "activate": (elementwise.activate, _activate),
    "rotate": (elementwise.rotate, _rotate),
    "rotate_and_store": (elementwise.rotate, partial(_step, True)),
    "patchify": (elementwise.patchify, _patchify),
    "quantized": (quantized.multiply, _quantized),
    "cutoff": (sampling.cutoff, _cutoff),
    "packed_attention": (attention.packed, _packed),
    "paged_attention": (attention.paged, partial(_step, False)),
}
