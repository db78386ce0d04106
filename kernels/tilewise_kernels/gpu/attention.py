"""Flash attention: one kernel for decoding, for prefill over a cached prefix and for packed tiles."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, import-untyped"

import math
from functools import cache, lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise_kernels import work
from tilewise_kernels.gpu import OPTIONS
from tilewise_kernels.transfer import upload

_FIELDS = tl.constexpr(work.FIELDS)


@triton.jit
def _load(rows, live, FIRST: tl.constexpr, COUNT: tl.constexpr, HEAD_DIM: tl.constexpr, MASKED: tl.constexpr):
    """Some channels of each row. What is masked is never read, so it may hold NaN."""
    channels = FIRST + tl.arange(0, COUNT)[None, :]
    if FIRST + COUNT > HEAD_DIM:
        loaded = tl.load(rows[:, None] + channels, live[:, None] & (channels < HEAD_DIM), 0.0)
    elif MASKED:
        loaded = tl.load(rows[:, None] + channels, live[:, None], 0.0)
    else:
        loaded = tl.load(rows[:, None] + channels)
    return loaded


@triton.jit
def _store(rows, live, values, FIRST: tl.constexpr, COUNT: tl.constexpr, HEAD_DIM: tl.constexpr):
    channels = FIRST + tl.arange(0, COUNT)[None, :]
    tl.store(rows[:, None] + channels, values, live[:, None] & (channels < HEAD_DIM))


@triton.jit(do_not_specialize=["first_item"])
def _attend(
    q,
    k,
    v,
    out,
    log_sums,
    plan,
    first_item,
    q_stride,
    k_stride,  # from block to block if paged, else from token to token
    v_stride,
    scale,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MAIN: tl.constexpr,  # a head is a power of two of channels and a smaller one, so 72 costs 80 and not 128
    REST: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,  # of the cache, over which attention is causal; 0 for packed tiles
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,  # an item sees a part of its context, and its result is merged later
):
    item = plan + first_item + tl.program_id(0) * _FIELDS
    first_row, length, first_query, context = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
    source, begin, end = tl.load(item + 4), tl.load(item + 5), tl.load(item + 6)
    if begin >= end:
        return

    kv_head = tl.program_id(1)
    query = first_query + tl.arange(0, QUERIES)
    token, head = query // GROUP, kv_head * GROUP + query % GROUP
    live = token < length
    row = (first_row + token).to(tl.int64)
    q_rows = q + row * q_stride + head * HEAD_DIM
    q_main = _load(q_rows, live, 0, MAIN, HEAD_DIM, True)
    main = tl.zeros((QUERIES, MAIN), tl.float32)
    if REST:
        q_rest = _load(q_rows, live, MAIN, REST, HEAD_DIM, True)
        rest = tl.zeros((QUERIES, REST), tl.float32)
    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)

    # Up to `edge` every query sees every key, so nothing is masked. Decoding waits on memory and has one loop.
    if SPLIT:
        edge = begin
    elif BLOCK_SIZE:
        edge = (context - length + first_query // GROUP + 1) // KEYS * KEYS
    else:
        edge = end // KEYS * KEYS
    for masked in tl.static_range(1 if SPLIT else 0, 2):
        if masked:
            low, high = edge, end
        else:
            low, high = begin, edge
        for first_key in range(low, high, KEYS):
            key = first_key + tl.arange(0, KEYS)
            held = key < high
            if BLOCK_SIZE:
                major = tl.load(plan + source + key // BLOCK_SIZE, held, 0).to(tl.int64)
                minor = (kv_head * BLOCK_SIZE + key % BLOCK_SIZE) * HEAD_DIM
            else:
                major = (source + key).to(tl.int64)
                minor = kv_head * HEAD_DIM
            k_rows, v_rows = k + major * k_stride + minor, v + major * v_stride + minor

            scores = tl.dot(q_main, tl.trans(_load(k_rows, held, 0, MAIN, HEAD_DIM, masked)), input_precision="ieee")
            if REST:
                k_rest = tl.trans(_load(k_rows, held, MAIN, REST, HEAD_DIM, masked))
                scores = tl.dot(q_rest, k_rest, scores, input_precision="ieee")
            if masked:
                visible = held[None, :]
                if BLOCK_SIZE:
                    visible = visible & (key[None, :] <= (context - length + token)[:, None])
                scores = tl.where(visible, scores, float("-inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 1)
            peak = new_peak
            rounded = weights.to(v.dtype.element_ty)
            v_main = _load(v_rows, held, 0, MAIN, HEAD_DIM, masked)
            main = tl.dot(rounded, v_main, main * decay[:, None], input_precision="ieee")
            if REST:
                v_rest = _load(v_rows, held, MAIN, REST, HEAD_DIM, masked)
                rest = tl.dot(rounded, v_rest, rest * decay[:, None], input_precision="ieee")

    heads = tl.num_programs(1) * GROUP
    if SPLIT:
        place = tl.program_id(0).to(tl.int64) * heads + head
        tl.store(log_sums + place, peak + tl.log2(total), live)
    else:
        place = row * heads + head
    _store(out + place * HEAD_DIM, live, main / total[:, None], 0, MAIN, HEAD_DIM)
    if REST:
        _store(out + place * HEAD_DIM, live, rest / total[:, None], MAIN, REST, HEAD_DIM)


@triton.jit(do_not_specialize=["first_merge"])
def _merge(parts, log_sums, out, plan, first_merge, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr):
    merge = plan + first_merge + tl.program_id(0) * 3
    row, begin, end = tl.load(merge).to(tl.int64), tl.load(merge + 1), tl.load(merge + 2)
    head, heads = tl.program_id(1), tl.num_programs(1)
    peak = tl.full((1,), float("-inf"), tl.float32)
    total = tl.zeros((1,), tl.float32)
    result = tl.zeros((WIDTH,), tl.float32)
    for first in range(begin, end, PARTS):
        part = first + tl.arange(0, PARTS)
        place = part.to(tl.int64) * heads + head
        sums = tl.load(log_sums + place, part < end, float("-inf"))
        values = _load(parts + place * HEAD_DIM, part < end, 0, WIDTH, HEAD_DIM, True)
        new_peak = tl.maximum(peak, tl.max(sums, 0))
        weights, decay = tl.exp2(sums - new_peak), tl.exp2(peak - new_peak)
        result = result * decay + tl.sum(values * weights[:, None], 0)
        total = total * decay + tl.sum(weights, 0)
        peak = new_peak
    channels = tl.arange(0, WIDTH)
    tl.store(out + (row * heads + head) * HEAD_DIM + channels, result / total, channels < HEAD_DIM)


def paged(q: Tensor, keys: Tensor, values: Tensor, step: work.Step) -> Tensor:
    q = side_by_side(q)
    out, (_, heads, head_dim), size = q.new_empty(q.shape), q.shape, keys.shape[1]
    if step.prefill:
        _launch(q, keys, values, out, None, step.plan, step.prefill, size)
    if step.merges:
        parts = q.new_empty((len(step.decode), heads, head_dim), dtype=torch.float32)
        log_sums = parts.new_empty(parts.shape[:2])
        _launch(q, keys, values, parts, log_sums, step.plan, step.decode, size)
        width = triton.next_power_of_2(head_dim)
        _merge[len(step.merges), heads](
            parts, log_sums, out, step.plan, step.merges.start, head_dim, width, 32, **OPTIONS
        )
    return out


def packed(q: Tensor, k: Tensor, v: Tensor, offsets: tuple[int, ...]) -> Tensor:
    out = q.new_empty(q.shape)
    items = _segment_items(offsets, work.queries_per_item(q.dtype, q.shape[2]))
    if len(items):
        q, k, v = map(side_by_side, (q, k, v))
        _launch(q, k, v, out, None, upload(items, q.device), range(0, len(items), work.FIELDS), 0)
    return out


def side_by_side(x: Tensor) -> Tensor:
    """`x`, [rows, heads, head_dim], with nothing between the heads of a row."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


@lru_cache(maxsize=1)  # every layer of a tower asks for the same; on the host, where no graph can point at it
def _segment_items(offsets: tuple[int, ...], queries: int) -> Tensor:
    return torch.from_numpy(work.segment_items(offsets, queries))


def _launch(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor | None, plan: Tensor, items: range, block_size: int
) -> None:
    kv_heads, head_dim = k.shape[-2:]
    settings = _settings(q.device, q.dtype, q.shape[1] // kv_heads, head_dim, block_size, log_sums is not None)
    strides, scale = (q.stride(0), k.stride(0), v.stride(0)), math.log2(math.e) / math.sqrt(head_dim)
    _attend[len(items), kv_heads](q, k, v, out, log_sums, plan, items.start, *strides, scale, **settings, **OPTIONS)


@cache
def _settings(
    device: torch.device, dtype: torch.dtype, group: int, head_dim: int, block_size: int, split: bool
) -> dict[str, int]:
    main = max(16, 1 << head_dim.bit_length() - 1)
    rest = max(16, triton.next_power_of_2(head_dim - main)) if head_dim > main else 0
    queries = max(16, triton.next_power_of_2(group)) if split else work.queries_per_item(dtype, head_dim)
    # Three tiles of keys and values fit the shared memory of an A100 or an H100, but not that of smaller cards.
    roomy = device.type != "cuda" or torch.cuda.get_device_capability(device) in ((8, 0), (9, 0), (10, 0))
    narrow = dtype.itemsize == 2 and head_dim <= 128
    # Behind a block table it takes five stages to keep three tiles in flight. Decoding has other programs to wait with.
    stages = 5 if block_size and not split else 3
    return {
        "GROUP": group,
        "HEAD_DIM": head_dim,
        "MAIN": main,
        "REST": rest,
        "BLOCK_SIZE": block_size,
        "QUERIES": queries,
        "KEYS": work.KEYS if narrow else work.KEYS // 2,
        "SPLIT": split,
        "num_warps": 8 if queries >= 128 else 4,
        "num_stages": stages if roomy and narrow else 2,
    }
