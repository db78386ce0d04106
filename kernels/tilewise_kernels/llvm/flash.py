"""Attention for many queries at once, with no score ever rounded or stored beyond a small tile.

A register's lanes are different queries. Keys and values are then only ever broadcast, so they need no transposing,
and the softmax needs no reduction across lanes. Any score will do to subtract from the others, so long as nothing
overflows. So scores become weights while still in registers, and a greater peak is sought only if they come out huge.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from tilewise_kernels import cpu
from tilewise_kernels.llvm.compiler import kernel, listed
from tilewise_kernels.llvm.functions import as_units, exp2, multiply_units, per_unit, transpose
from tilewise_kernels.llvm.language import Code, Pointer, Value, Variable

_CHUNK = 64  # keys whose scores are held at once
_ROWS = 4  # keys, or columns of values, in one tile of registers
_HEAVIEST = 2.0**24  # the most that a chunk's weights may add up to, relative to the peak's


def pays(dtype: torch.dtype, head_dim: int) -> bool:
    """torch's own attention is tuned for Intel's matrix units, and this has been tuned only on x86-64."""
    return head_dim % _ROWS == 0 and cpu.is_x86() and not (dtype == torch.bfloat16 and cpu.has_amx())


def plan(runs: Sequence[Sequence[int]], heads: int, kv_heads: int, *, causal: bool) -> Tensor:
    """Cuts runs of queries small enough for every thread to have several pieces, and lists these after their count.

    A run or a piece is its first row, its tokens, its context, and where its keys begin among the rows or the tables.
    """
    # Each piece copies its context, so it should be long. 192 is a whole number of tiles for most groups.
    queries = sum(run[1] for run in runs) * heads // (4 * torch.get_num_threads())
    step = max(1, min(1024, max(256, queries // 192 * 192)) // (heads // kv_heads))
    pieces = [
        (row + at, min(step, tokens - at), context - causal * max(0, tokens - at - step), keys)
        for row, tokens, context, keys in runs
        for at in range(0, tokens, step)
    ]
    return listed(sorted(pieces, key=lambda piece: -piece[1] * piece[2]))


def attend(q: Tensor, k: Tensor, v: Tensor, out: Tensor, pieces: Tensor, tables: Tensor | None = None) -> None:
    """`q` and `out` are [rows, heads, head_dim], and every last axis is contiguous.

    Without `tables`, `k` and `v` are [rows, kv_heads, head_dim] and attention is bidirectional. With them, they are
    [blocks, block_size, kv_heads, head_dim] and it is causal.
    """
    rows, heads, head_dim = q.shape
    block_size, blocks = (0, 0) if tables is None else (k.shape[1], tables.data_ptr())
    _flash(q.dtype, heads, k.shape[-2], head_dim, block_size)(
        torch.get_num_threads() if len(pieces) > 1 else 1,
        rows,
        *(number for x in (q, k, v, out) for number in (x.data_ptr(), x.stride(0), x.stride(-3), x.stride(-2))),
        *(pieces.data_ptr(), blocks),
    )


class _Strided:
    def __init__(self, code: Code, dtype: torch.dtype) -> None:
        self.start, self.block, self.row, self.head = code.tensor(dtype), code.integer(), code.integer(), code.integer()

    def at(self, row: Value, head: Value) -> Pointer:
        return self.start + (row * self.row + head * self.head)


@kernel
def _flash(code: Code, dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int, block_size: int) -> None:
    q, k, v, out = (_Strided(code, dtype) for _ in range(4))
    pieces, tables, group = code.tensor(torch.int64), code.tensor(torch.int64), heads // kv_heads

    for item in code.shared_range(pieces.load() * kv_heads):
        kv_head = item % kv_heads
        first_row, tokens, context, first_key = ((pieces + 1 + (item // kv_heads * 4 + at)).load() for at in range(4))

        def stored(x: _Strided, key: Value) -> Pointer:
            key = key.at_most(context - 1)  # padding repeats the last key: what follows it may be another's NaN
            if not block_size:
                return x.at(first_key + key, kv_head)
            return x.at(key % block_size, kv_head) + (tables + (first_key + key // block_size)).load() * x.block

        def place(x: _Strided, query: Value) -> tuple[Pointer, Value]:
            query = query.at_most(tokens * group - 1)
            seen = context - tokens + query // group + 1 if block_size else context
            return x.at(first_row + query // group, kv_head * group + query % group), seen

        room = (context + _CHUNK) * (head_dim // per_unit(code, dtype))
        with code.heap(room * 2) as keys:
            tile = _Tile(code, dtype, head_dim, keys, keys + room)
            tile.pack(lambda key: stored(k, key), lambda key: stored(v, key), context)
            for first in code.range(tokens * group, tile.width):
                tile.attend(lambda lane: place(q, first + lane))
                for lane in code.range((tokens * group - first).at_most(tile.width)):
                    place(out, first + lane)[0].store(tile.result(lane))


class _Tile:
    """Writes the code for one tile of queries. Its buffers have a row for each key or column, and a lane per query."""

    def __init__(self, code: Code, dtype: torch.dtype, head_dim: int, keys: Pointer, values: Pointer) -> None:
        self.code, self.dtype, self.head_dim, self.keys, self.values = code, dtype, head_dim, keys, values
        self.lanes, registers, _ = code.target
        self.per_unit = per_unit(code, dtype)
        self.units = head_dim // self.per_unit
        self.width = self.lanes * (4 if registers == 32 else 2)
        self.columns = range(0, self.width, self.lanes)
        self.padded = -(-head_dim // self.lanes) * self.lanes
        self.queries, self.output = (code.buffer(self.padded * self.width) for _ in range(2))
        self.rows = code.buffer(self.width * self.padded)  # either of those, with a row for each query
        self.weights, self.seen = code.buffer(_CHUNK * self.width), code.buffer(self.width, torch.int32)
        self.peak, self.total, self.added = (code.buffer(self.width) for _ in range(3))
        self.scale = head_dim**-0.5 * math.log2(math.e)

    def pack(self, key_at: Callable[[Value], Pointer], value_at: Callable[[Value], Pointer], context: Value) -> None:
        """Copies a context into units. A unit of keys spans columns, and a unit of values spans keys."""
        for key in self.code.range((context + _CHUNK - 1) // _CHUNK * _CHUNK, self.per_unit):
            for own in (key + offset for offset in range(self.per_unit)):
                (self.keys + own * self.units).store(as_units(key_at(own)).load(self.units))
            values = [value_at(key + offset).load(self.head_dim) for offset in range(self.per_unit)]
            (self.values + key // self.per_unit * self.head_dim).store(self._joined(values))

    def attend(self, query_at: Callable[[Value], tuple[Pointer, Value]]) -> None:
        """`query_at` gives a lane's query, and how many keys it sees. No lane sees fewer than the one before it."""
        code, width = self.code, self.width
        stride = -(-self.units // self.lanes) * self.lanes
        for lane in code.range(width):
            query, seen = query_at(lane)
            (self.seen + lane).store(seen.cast("trunc", "i32"))
            (self.rows + lane * stride).store(as_units(query).load(self.units))
        transpose(self.rows, self.queries, width, stride)
        self.peak.store(code.constant(-3e38, lanes=width))
        self._raise_peak(code.constant(0, "i64"), _ROWS)
        self.total.store(code.constant(0, lanes=width))
        for column in code.range(self.head_dim):
            (self.output + column * width).store(code.constant(0, lanes=width))

        for first in code.range((self.seen + (width - 1)).load().cast("zext", "i64"), _CHUNK):
            self._soften(first)
            with code.when((self.added.load(width) > _HEAVIEST).any()):
                before = self.peak.load(width)
                self._raise_peak(first, _CHUNK)
                self._rescale(exp2((before - self.peak.load(width)) * self.scale, torch.float32))
                self._soften(first)
            self.total.store(self.total.load(width) + self.added.load(width))
            self._weigh(first)
        transpose(self.output, self.rows, self.padded, width)

    def result(self, lane: Value) -> Value:
        row = (self.rows + lane * self.padded).load(self.head_dim)
        return row * (self.code.constant(1) / (self.total + lane).load())

    def _scores(self, key: Value) -> list[list[Value]]:
        """Of a few keys from this one on, by key and then by register. Minus infinity where a query must not see it."""
        zeros = [[self.code.constant(0, lanes=self.lanes) for _ in self.columns]] * _ROWS
        sums = self._product(zeros, self.keys + key * self.units, self.units, 1, self.queries, self.units)
        position = key.cast("trunc", "i32")
        with self.code.when(position + _ROWS > self.seen.load()):
            for row, scores in enumerate(sums):
                for column, score in zip(self.columns, scores, strict=True):
                    score.set(score.get().where(position + row < (self.seen + column).load(self.lanes), -math.inf))
        return [[score.get() for score in scores] for scores in sums]

    def _raise_peak(self, first: Value, keys: int) -> None:
        for key in self.code.range(keys, _ROWS):
            for column, scores in zip(self.columns, zip(*self._scores(first + key), strict=True), strict=True):
                peak = self.peak + column
                peak.store(reduce(Value.at_least, scores, peak.load(self.lanes)))

    def _rescale(self, decay: Value) -> None:
        self.total.store(self.total.load(self.width) * decay)
        for row in (self.output + column * self.width for column in self.code.range(self.head_dim)):
            row.store(row.load(self.width) * decay)

    def _soften(self, first: Value) -> None:
        """Stores the chunk's weights, and their sum in `added`."""
        self.added.store(self.code.constant(0, lanes=self.width))
        for key in self.code.range(_CHUNK, _ROWS):
            for column, scores in zip(self.columns, zip(*self._scores(first + key), strict=True), strict=True):
                peak, added = (self.peak + column).load(self.lanes), self.added + column
                weights = [exp2((score - peak) * self.scale, self.dtype) for score in scores]
                added.store(added.load(self.lanes) + ((weights[0] + weights[1]) + (weights[2] + weights[3])))
                for row in range(0, _ROWS, self.per_unit):
                    unit = self._joined(weights[row : row + self.per_unit])
                    (self.weights + ((key + row) // self.per_unit * self.width + column)).store(unit)

    def _weigh(self, first: Value) -> None:
        for top in self.code.range(self.head_dim, _ROWS):
            places = [[self.output + ((top + row) * self.width + at) for at in self.columns] for row in range(_ROWS)]
            earlier = [[place.load(self.lanes) for place in row] for row in places]
            values = self.values + (first // self.per_unit * self.head_dim + top)
            sums = self._product(earlier, values, 1, self.head_dim, self.weights, _CHUNK // self.per_unit)
            for row, results in zip(places, sums, strict=True):
                for place, result in zip(row, results, strict=True):
                    place.store(result.get())

    def _product(
        self, initial: list[list[Value]], left: Pointer, row_stride: int, step_stride: int, right: Pointer, steps: int
    ) -> list[list[Variable]]:
        """`initial + left @ right`, in registers, where `left` is [rows, steps] and `right` is [steps, width]."""
        sums = [[Variable(value) for value in row] for row in initial]
        for step in self.code.range(steps):
            vectors = [(right + (step * self.width + at)).load(self.lanes) for at in self.columns]
            for row, totals in enumerate(sums):
                unit = (left + (step * step_stride + row * row_stride)).load().repeat(self.lanes)
                for total, vector in zip(totals, vectors, strict=True):
                    total.set(multiply_units(total.get(), vector, unit, self.dtype))
        return sums

    def _joined(self, values: Sequence[Value]) -> Value:
        if self.per_unit == 1:
            return values[0]
        low, high = (value.cast("bitcast", "i32") + 0x8000 for value in values)
        upper = [lane + 1 + side * 2 * low.lanes for lane in range(0, 2 * low.lanes, 2) for side in range(2)]
        return low.cast("bitcast", "i16").pick(upper, high.cast("bitcast", "i16")).cast("bitcast", "float")
