"""The small operations between a decoder's products. In torch each is several calls, which cost more than the work."""

from collections.abc import Callable, Iterator
from functools import reduce

import torch
from torch import Tensor

from tilewise_kernels.llvm.compiler import kernel, threads_for
from tilewise_kernels.llvm.functions import activated, store_sum
from tilewise_kernels.llvm.language import Code, Pointer, Value, Variable

_STRIDE = 64  # values in one turn of a loop


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:  # contiguous [..., width]
    """A layer norm with a bias, and an RMS norm without."""
    out, size, width = torch.empty_like(x), x.numel(), x.shape[-1]
    _norm(x.dtype, width, eps, bias is not None)(
        threads_for(size),
        size // width,
        *(x.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr()),
    )
    return out


def gated_silu(x: Tensor) -> Tensor:  # contiguous [rows, 2 * width] -> [rows, width]
    rows, both = x.shape
    out = x.new_empty((rows, both // 2))
    _gated_silu(x.dtype, both // 2)(threads_for(rows * both), rows, x.data_ptr(), out.data_ptr())
    return out


def finish(y: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:  # contiguous [..., width]
    """`activation` is one of `FUSED`, or None."""
    out, size, width = torch.empty_like(y), y.numel(), y.shape[-1]
    added = 0 if residual is None else residual.data_ptr()
    _finish(y.dtype, width, activation)(threads_for(size), size // width, y.data_ptr(), added, out.data_ptr())
    return out


def rotate_and_store(
    qk: Tensor, v: Tensor, turn: tuple[Tensor, Tensor], keys: Tensor, values: Tensor, slots: tuple[Tensor, ...]
) -> Tensor:
    """Returns the rotated queries. Each row of `qk` and `v` is contiguous; `turn` is a `Rotation`'s cos and sin."""
    rows, both, head_dim = qk.shape
    _, block_size, kv_heads, _ = keys.shape
    q = qk.new_empty((rows, both - kv_heads, head_dim))
    _rotate_and_store(qk.dtype, both - kv_heads, kv_heads, head_dim, block_size)(
        threads_for(rows * both * head_dim),
        rows,
        *(qk.data_ptr(), v.data_ptr(), turn[0].data_ptr(), turn[1].data_ptr(), keys.data_ptr(), values.data_ptr()),
        *(q.data_ptr(), slots[0].data_ptr(), slots[1].data_ptr(), qk.stride(0), v.stride(0)),
    )
    return q


def _columns(code: Code, width: int) -> Iterator[tuple[Value | int, int]]:
    """The start and length of each piece of a row."""
    if width >= _STRIDE:
        for column in code.range(width - width % _STRIDE, _STRIDE):
            yield column, _STRIDE
    if rest := width % _STRIDE:
        yield width - rest, rest


def _shared_rows(code: Code) -> Iterator[Value]:
    """Threads take rows a few at a time, or they would spend longer on the counter than on the rows."""
    for bunch in code.shared_range((code.rows + 7) // 8):
        for offset in code.range((code.rows - bunch * 8).at_most(8)):
            yield bunch * 8 + offset


def _mean(row: Pointer, width: int, of: Callable[[Value], Value]) -> Value:
    code = row.address.code
    sums = {length: Variable(code.constant(0, lanes=length)) for length in (_STRIDE, width % _STRIDE) if length}
    for column, length in _columns(code, width):
        sums[length].set(sums[length].get() + of((row + column).load(length)))
    return reduce(Value.__add__, (each.get().sum() for each in sums.values())) / width


@kernel
def _norm(code: Code, dtype: torch.dtype, width: int, eps: float, centred: bool) -> None:
    x, weight, bias, out = (code.tensor(dtype) for _ in range(4))
    for start in (row * width for row in _shared_rows(code)):
        mean = _mean(x + start, width, lambda values: values) if centred else 0.0
        variance = _mean(x + start, width, lambda values: (values - mean) * (values - mean))
        scale = code.constant(1) / (variance + eps).apply("sqrt")
        for column, length in _columns(code, width):
            normed = ((x + start + column).load(length) - mean) * scale * (weight + column).load(length)
            (out + start + column).store(normed + (bias + column).load(length) if centred else normed)


@kernel
def _gated_silu(code: Code, dtype: torch.dtype, width: int) -> None:
    x, out = code.tensor(dtype), code.tensor(dtype)
    for row in _shared_rows(code):
        for column, length in _columns(code, width):
            gate, up = ((x + (row * 2 + half) * width + column).load(length) for half in range(2))
            (out + row * width + column).store(activated(gate, "silu", torch.float32) * up)


@kernel
def _finish(code: Code, dtype: torch.dtype, width: int, activation: str | None) -> None:
    y, residual, out = (code.tensor(dtype) for _ in range(3))
    for start in (row * width for row in _shared_rows(code)):
        for column, length in _columns(code, width):
            store_sum(activated((y + start + column).load(length), activation, dtype), residual, out, start + column)


@kernel
def _rotate_and_store(code: Code, dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int, size: int) -> None:
    qk, v, cos, sin, keys, values, q = (code.tensor(dtype) for _ in range(7))
    blocks, offsets = code.tensor(torch.int64), code.tensor(torch.int64)
    qk_stride, v_stride = code.integer(), code.integer()
    swapped = [(lane + head_dim // 2) % head_dim for lane in range(head_dim)]
    for row in _shared_rows(code):
        straight, across = ((table + row * head_dim).load(head_dim) for table in (cos, sin))

        def rotated(head: Value) -> Value:
            x = (qk + (row * qk_stride + head * head_dim)).load(head_dim)
            return x * straight + x.pick(swapped) * across

        for head in code.range(heads):
            (q + (row * heads + head) * head_dim).store(rotated(head))
        for head in code.range(kv_heads):
            slot = (((blocks + row).load() * kv_heads + head) * size + (offsets + row).load()) * head_dim
            (keys + slot).store(rotated(head + heads))
            (values + slot).store((v + (row * v_stride + head * head_dim)).load(head_dim))
