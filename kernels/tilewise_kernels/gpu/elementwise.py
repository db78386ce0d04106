"""Kernels that pass over their input once. They compute in float32 and round when they store."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, import-untyped"

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise_kernels.gpu import OPTIONS
from tilewise_kernels.gpu.attention import side_by_side
from tilewise_kernels.rotary import Rotation

_VALUES = 2048  # for one program: 16 a thread, which is two loads of 16 bytes


@triton.jit(do_not_specialize=["rows"])
def _norm(
    x, residual, weight, out, sums, rows, stride, eps, WIDTH: tl.constexpr, ROWS: tl.constexpr, PAD: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, PAD)[None, :]
    live = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * stride + column, live, 0.0).to(tl.float32)
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    if residual is not None:
        added = (values + tl.load(residual + row * WIDTH + column, live, 0.0).to(tl.float32)).to(x.dtype.element_ty)
        tl.store(sums + row * WIDTH + column, added, live)
        values = added.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)
    tl.store(out + row * WIDTH + column, values * inverse[:, None] * gain, live)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normalize(x, None, None, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    sums = x.new_empty(x.shape)
    return sums, _normalize(x, residual.contiguous(), sums, weight, eps)


def _normalize(x: Tensor, residual: Tensor | None, sums: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    out, flat = x.new_empty(x.shape), _as_rows(x)
    rows, width = flat.shape
    pad = triton.next_power_of_2(width)
    at_once = max(1, _VALUES // pad)
    _norm[(triton.cdiv(rows, at_once),)](
        flat, residual, weight, out, sums, rows, flat.stride(0), eps, width, at_once, pad, num_warps=8, **OPTIONS
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _activate(x, out, rows, stride, WIDTH: tl.constexpr, NAME: tl.constexpr, GATED: tl.constexpr, VALUES: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    row, column = index // WIDTH, index % WIDTH
    source, live = x + row * stride + column, row < rows
    values = tl.load(source, live, 0.0).to(tl.float32)
    if NAME == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif NAME == "quick_gelu":
        values *= tl.sigmoid(1.702 * values)
    elif NAME == "silu":
        values *= tl.sigmoid(values)
    elif NAME == "relu":
        values = tl.where(values < 0, 0.0, values)
    else:  # GELU by tanh, for (1 + tanh(z)) / 2 is sigmoid(2 z)
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    if GATED:
        values *= tl.load(source + WIDTH, live, 0.0).to(tl.float32)
    tl.store(out + index, values, live)


def activate(x: Tensor, activation: str, gated: bool) -> Tensor:
    flat, width = _as_rows(x), x.shape[-1] // (1 + gated)
    out = x.new_empty((*x.shape[:-1], width))
    grid = (triton.cdiv(out.numel(), _VALUES),)
    _activate[grid](flat, out, flat.shape[0], flat.stride(0), width, activation, gated, _VALUES, **OPTIONS)
    return out


@triton.jit
def _rotate(
    x,
    cos,
    sin,
    out,
    v,
    keys,
    values,
    plan,
    x_stride,
    v_stride,
    HEADS: tl.constexpr,  # the first heads of `x`, which go to `out`
    KV_HEADS: tl.constexpr,  # the others, which go to the cache with their values
    HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    PAD: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    channel = tl.arange(0, PAD)[None, :]
    live = (head < HEADS + KV_HEADS) & (channel < HALF)
    source = x + row * x_stride + head * (2 * HALF) + channel
    low, high = tl.load(source, live, 0.0).to(tl.float32), tl.load(source + HALF, live, 0.0).to(tl.float32)
    angle = row * (2 * HALF) + HALF + channel
    c = tl.load(cos + angle, channel < HALF, 0.0).to(tl.float32)
    s = tl.load(sin + angle, channel < HALF, 0.0).to(tl.float32)
    low, high = low * c - high * s, high * c + low * s

    target = out + (row * HEADS + head) * (2 * HALF) + channel
    tl.store(target, low, live & (head < HEADS))
    tl.store(target + HALF, high, live & (head < HEADS))
    if KV_HEADS:
        block, offset = tl.load(plan + row).to(tl.int64), tl.load(plan + tl.num_programs(0) + row)
        slot = ((block * KV_HEADS + head - HEADS) * BLOCK_SIZE + offset) * (2 * HALF) + channel
        stored = live & (head >= HEADS)
        tl.store(keys + slot, low, stored)
        tl.store(keys + slot + HALF, high, stored)
        value = v + row * v_stride + (head - HEADS) * (2 * HALF) + channel
        tl.store(values + slot, tl.load(value, stored), stored)
        tl.store(values + slot + HALF, tl.load(value + HALF, stored), stored)


def rotate(
    x: Tensor,
    rotation: Rotation,
    v: Tensor | None = None,
    keys: Tensor | None = None,
    values: Tensor | None = None,
    plan: Tensor | None = None,
) -> Tensor:
    """With `v`, the last heads of `x` are keys, and both go to the slots that `plan` names. Returns the other heads."""
    x, v = side_by_side(x), None if v is None else side_by_side(v)
    (rows, heads, head_dim), (size, kv_heads) = x.shape, (0, 0) if keys is None else keys.shape[1:3]
    out, pad = x.new_empty((rows, heads - kv_heads, head_dim)), triton.next_power_of_2(head_dim // 2)
    at_once = max(1, _VALUES // (2 * pad))
    tensors = (x, rotation.cos.contiguous(), rotation.sin.contiguous(), out, v, keys, values, plan)
    sizes = (heads - kv_heads, kv_heads, head_dim // 2, size, at_once, pad)
    _rotate[rows, triton.cdiv(heads, at_once)](
        *tensors, x.stride(0), 0 if v is None else v.stride(0), *sizes, **OPTIONS
    )
    return out


@triton.jit(do_not_specialize=["count", "columns", "width"])
def _patchify(tile, scale, shift, out, count, columns, width, SIDE: tl.constexpr, VALUES: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    patch, within = (index // (3 * SIDE * SIDE)).to(tl.int32), (index % (3 * SIDE * SIDE)).to(tl.int32)
    channel = within // (SIDE * SIDE)
    y, x = patch // columns * SIDE + within // SIDE % SIDE, patch % columns * SIDE + within % SIDE
    pixels = tl.load(tile + (y.to(tl.int64) * width + x) * 3 + channel, patch < count, 0).to(tl.float32)
    tl.store(out + index, pixels * tl.load(scale + channel) + tl.load(shift + channel), patch < count)


def patchify(tile: Tensor, patch_size: int, scale: Tensor, shift: Tensor, dtype: torch.dtype) -> Tensor:
    rows, columns = tile.shape[0] // patch_size, tile.shape[1] // patch_size
    out = tile.new_empty((rows * columns, 3 * patch_size**2), dtype=dtype)
    tensors = (tile.contiguous(), scale.contiguous(), shift.contiguous(), out)
    _patchify[(triton.cdiv(out.numel(), _VALUES),)](
        *tensors, len(out), columns, tile.shape[1], patch_size, _VALUES, **OPTIONS
    )
    return out


def _as_rows(x: Tensor) -> Tensor:
    flat = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    return flat if flat.stride(1) == 1 else flat.contiguous()
