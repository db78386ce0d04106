"""Attention for many queries at once, with no score ever rounded or stored beyond a small tile.

A register's lanes are different queries. Keys and values are then only ever broadcast, so they need no transposing,
and the softmax needs no reduction across lanes. A "unit" is 32 bits of an operand: one float32, or a pair of bfloat16
where the processor multiplies pairs.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from tilewise_kernels import cpu
from tilewise_kernels.llvm.compiler import kernel, target
from tilewise_kernels.llvm.functions import exp2, multiply_pairs
from tilewise_kernels.llvm.language import Code, Pointer, Value, Variable

_CHUNK = 64  # keys whose scores are held at once
_ROWS = 4  # keys, or columns of values, in one tile of registers
_HIGH = -0x10000  # the upper bfloat16 of a unit


def pays(dtype: torch.dtype, head_dim: int) -> bool:
    """torch's own attention is tuned for Intel's matrix units, and this has been tuned only on x86-64."""
    return head_dim % _ROWS == 0 and cpu.is_x86() and not (dtype == torch.bfloat16 and cpu.has_amx())


class Plan:
    """Runs of queries, cut small enough for every thread to have several."""

    def __init__(self, runs: Iterable[Sequence[int]], heads: int, kv_heads: int, *, causal: bool) -> None:
        """A run is its first row, its tokens, its context, and where its keys begin among the rows or the tables."""
        runs, self.threads = list(runs), torch.get_num_threads()
        # Each piece copies its context, so it should be long. 192 is a whole number of tiles for most groups.
        queries = min(1024, max(256, sum(run[1] for run in runs) * heads // (4 * self.threads) // 192 * 192))
        step = max(1, queries // (heads // kv_heads))
        pieces = [
            (row + at, min(step, tokens - at), context - causal * max(0, tokens - at - step), keys)
            for row, tokens, context, keys in runs
            for at in range(0, tokens, step)
        ]
        self.pieces = torch.from_numpy(np.array(sorted(pieces, key=lambda p: -p[1] * p[2]), np.int64))
        self.context = max(run[2] for run in runs) + _CHUNK


def attend(q: Tensor, k: Tensor, v: Tensor, out: Tensor, plan: Plan, tables: Tensor | None = None) -> None:
    """`q` and `out` are [rows, heads, head_dim], and every last axis is contiguous.

    Without `tables`, `k` and `v` are [rows, kv_heads, head_dim] and attention is bidirectional. With them, they are
    [blocks, block_size, kv_heads, head_dim] and it is causal.
    """
    _, heads, head_dim = q.shape
    scratch = torch.empty(plan.threads, 2 * plan.context * head_dim, dtype=torch.float32)
    block_size, blocks = (0, 0) if tables is None else (k.shape[1], tables.data_ptr())
    _flash(q.dtype, heads, k.shape[-2], head_dim, block_size)(
        plan.threads,
        *(number for x in (q, k, v, out) for number in (x.data_ptr(), x.stride(0), x.stride(-3), x.stride(-2))),
        *(plan.pieces.data_ptr(), plan.pieces.shape[0], blocks, scratch.data_ptr(), plan.context),
    )


class _Strided:
    def __init__(self, code: Code, dtype: torch.dtype) -> None:
        self.start, self.block, self.row, self.head = code.tensor(dtype), code.integer(), code.integer(), code.integer()

    def at(self, row: Value, head: Value) -> Pointer:
        return self.start + (row * self.row + head * self.head)


@kernel
def _flash(code: Code, dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int, block_size: int) -> None:
    q, k, v, out = (_Strided(code, dtype) for _ in range(4))
    pieces, count, tables = code.tensor(torch.int64), code.integer(), code.tensor(torch.int64)
    scratch, room = code.tensor(torch.float32), code.integer() * head_dim
    keys = scratch + code.thread() * room * 2
    tile, group = _Tile(code, dtype, head_dim, keys, keys + room), heads // kv_heads

    for item in code.shared_range(count * kv_heads):
        kv_head = item % kv_heads
        first_row, tokens, context, first_key = ((pieces + (item // kv_heads * 4 + at)).load() for at in range(4))

        def stored(x: _Strided, key: Value) -> Pointer:
            key = key.at_most(context - 1)  # padding repeats the last key: what follows it may be another's NaN
            if not block_size:
                return x.at(first_key + key, kv_head)
            return x.at(key % block_size, kv_head) + (tables + (first_key + key // block_size)).load() * x.block

        tile.pack(lambda key: stored(k, key), lambda key: stored(v, key), context)
        for first in code.range(tokens * group, tile.width):

            def place(x: _Strided, lane: Value) -> tuple[Pointer, Value]:
                query = (first + lane).at_most(tokens * group - 1)
                seen = context - tokens + query // group + 1 if block_size else context
                return x.at(first_row + query // group, kv_head * group + query % group), seen

            tile.attend(lambda lane: place(q, lane))
            for lane in code.range((tokens * group - first).at_most(tile.width)):
                place(out, lane)[0].store(tile.result(lane))


class _Tile:
    """Writes the code for one tile of queries. Its buffers have a row for each key or column, and a lane per query."""

    def __init__(self, code: Code, dtype: torch.dtype, head_dim: int, keys: Pointer, values: Pointer) -> None:
        self.code, self.dtype, self.head_dim, self.keys, self.values = code, dtype, head_dim, keys, values
        self.lanes, registers, pairs = target()
        self.per_unit = 2 if pairs and dtype == torch.bfloat16 else 1
        self.units = head_dim // self.per_unit
        self.width = self.lanes * (4 if registers == 32 else 2)
        self.columns = range(0, self.width, self.lanes)
        self.queries, self.scores = code.buffer(self.units * self.width), code.buffer(_CHUNK * self.width)
        self.output, self.row = code.buffer(head_dim * self.width), code.buffer(head_dim)
        self.seen = code.buffer(self.width, torch.int32)
        self.peak, self.total, self.decay = (code.buffer(self.width) for _ in range(3))

    def pack(self, key_at: Callable[[Value], Pointer], value_at: Callable[[Value], Pointer], context: Value) -> None:
        """Copies a context into units. A unit of keys spans columns, and a unit of values spans keys."""
        for key in self.code.range((context + _CHUNK - 1) // _CHUNK * _CHUNK, self.per_unit):
            for own in (key + offset for offset in range(self.per_unit)):
                (self.keys + own * self.units).store(self._as_units(key_at(own)).load(self.units))
            values = [value_at(key + offset).load(self.head_dim) for offset in range(self.per_unit)]
            (self.values + key // self.per_unit * self.head_dim).store(self._joined(values))

    def attend(self, query_at: Callable[[Value], tuple[Pointer, Value]]) -> None:
        """`query_at` gives a lane's query, and how many keys it sees. The last lane sees the most."""
        code, width = self.code, self.width
        for lane in code.range(width):
            query, seen = query_at(lane)
            (self.seen + lane).store(seen.cast("trunc", "i32"))
            for unit in code.range(self.units):
                (self.queries + (unit * width + lane)).store((self._as_units(query) + unit).load())
        self.peak.store(code.constant(-3e38, lanes=width))
        self.total.store(code.constant(0, lanes=width))
        for column in code.range(self.head_dim):
            (self.output + column * width).store(code.constant(0, lanes=width))
        for first in code.range((self.seen + (width - 1)).load().cast("zext", "i64"), _CHUNK):
            self._score(first)
            self._soften()
            self._weigh(first)

    def result(self, lane: Value) -> Value:
        for column in self.code.range(self.head_dim, _ROWS):
            for own in (column + offset for offset in range(_ROWS)):
                (self.row + own).store((self.output + (own * self.width + lane)).load())
        return self.row.load(self.head_dim) * (self.code.constant(1) / (self.total + lane).load())

    def _score(self, first: Value) -> None:
        for key in self.code.range(_CHUNK, _ROWS):
            zeros = [[self.code.constant(0, lanes=self.lanes) for _ in self.columns]] * _ROWS
            sums = self._product(zeros, self.keys + (first + key) * self.units, self.units, 1, self.queries, self.units)
            for row, scores in enumerate(sums):
                position = (first + key + row).cast("trunc", "i32")
                for column, score in zip(self.columns, scores, strict=True):
                    visible = position < (self.seen + column).load(self.lanes)
                    (self.scores + ((key + row) * self.width + column)).store(score.where(visible, -math.inf))

    def _soften(self) -> None:
        """Turns the chunk's scores into weights, in place, relative to the greatest score so far."""
        code, width, scale = self.code, self.width, self.head_dim**-0.5 * math.log2(math.e)
        before = self.peak.load(width)
        peak = Variable(before)
        for key in code.range(_CHUNK):
            peak.set(peak.get().at_least((self.scores + key * width).load(width)))
        self.peak.store(peak.get())
        self.decay.store(exp2((before - peak.get()) * scale, torch.float32))
        for column in code.range(width, self.lanes):
            top = (self.peak + column).load(self.lanes)
            total = Variable((self.total + column).load(self.lanes) * (self.decay + column).load(self.lanes))
            for key in code.range(_CHUNK, _ROWS):
                scores = [(self.scores + ((key + row) * width + column)).load(self.lanes) for row in range(_ROWS)]
                weights = [exp2((score - top) * scale, self.dtype) for score in scores]
                total.set(total.get() + ((weights[0] + weights[1]) + (weights[2] + weights[3])))
                for row in range(0, _ROWS, self.per_unit):
                    unit = self._joined(weights[row : row + self.per_unit])
                    (self.scores + ((key + row) // self.per_unit * width + column)).store(unit)
            (self.total + column).store(total.get())

    def _weigh(self, first: Value) -> None:
        for top in self.code.range(self.head_dim, _ROWS):
            places = [[self.output + ((top + row) * self.width + at) for at in self.columns] for row in range(_ROWS)]
            decays = [(self.decay + at).load(self.lanes) for at in self.columns]
            earlier = [[place.load(self.lanes) * by for place, by in zip(row, decays, strict=True)] for row in places]
            values = self.values + (first // self.per_unit * self.head_dim + top)
            sums = self._product(earlier, values, 1, self.head_dim, self.scores, _CHUNK // self.per_unit)
            for row, results in zip(places, sums, strict=True):
                for place, result in zip(row, results, strict=True):
                    place.store(result)

    def _product(
        self, initial: list[list[Value]], left: Pointer, row_stride: int, step_stride: int, right: Pointer, steps: int
    ) -> list[list[Value]]:
        """`initial + left @ right`, in registers, where `left` is [rows, steps] and `right` is [steps, width]."""
        sums = [[Variable(value) for value in row] for row in initial]
        for step in self.code.range(steps):
            vectors = [(right + (step * self.width + at)).load(self.lanes) for at in self.columns]
            for row, totals in enumerate(sums):
                unit = (left + (step * step_stride + row * row_stride)).load().repeat(self.lanes)
                for total, vector in zip(totals, vectors, strict=True):
                    total.set(self._multiply_add(total.get(), vector, unit))
        return [[total.get() for total in row] for row in sums]

    def _multiply_add(self, total: Value, left: Value, right: Value) -> Value:
        return total + left * right if self.per_unit == 1 else multiply_pairs(total, left, right)

    def _as_units(self, row: Pointer) -> Pointer:
        return row.view(torch.float32) if self.per_unit == 2 else row

    def _joined(self, values: Sequence[Value]) -> Value:
        if self.per_unit == 1:
            return values[0]
        low, high = (value.cast("bitcast", "i32") + 0x8000 for value in values)
        return ((low >> 16) | (high & _HIGH)).cast("bitcast", "float")
