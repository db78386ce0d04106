"""Flash attention for one tile of queries.

A register's lanes are different queries. Keys and values are then only ever broadcast, so they need no transposing,
and the softmax needs no reduction across lanes. Any score will do to subtract from the others, so long as nothing
overflows. So scores become weights while still in registers, and a greater peak is sought only if they come out huge.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import torch

from tilewise_kernels.llvm.functions import as_units, exp2, multiply_units, per_unit, transpose
from tilewise_kernels.llvm.language import Code, Pointer, RowAt, Value, Variable

CHUNK = 64  # keys whose scores are held at once
ROWS = 4  # keys, or columns of values, in one tile of registers
HEAVIEST = 24  # a chunk's weights may add up to two to this power, relative to the peak's


class Queries:
    """Writes the code for one tile of queries. Its buffers have a row for each key or column, and a lane per query."""

    def __init__(self, code: Code, dtype: torch.dtype, head_dim: int) -> None:
        self.code, self.dtype, self.head_dim = code, dtype, head_dim
        self.lanes, registers, _ = code.target
        self.per_unit = self._values_in_unit()
        self.units = head_dim // self.per_unit
        self.width = self.lanes * (4 if registers == 32 else 2)
        self.columns = range(0, self.width, self.lanes)
        self.padded = -(-head_dim // self.lanes) * self.lanes
        self.queries, self.output = (code.buffer(self.padded * self.width) for _ in range(2))
        self.rows = code.buffer(self.width * self.padded)  # either of those, with a row for each query
        self.weights, self.seen = code.buffer(CHUNK * self.width), code.buffer(self.width, torch.int32)
        self.peak, self.total, self.added = (code.buffer(self.width) for _ in range(3))
        self.scale = head_dim**-0.5 * math.log2(math.e)

    def room(self, context: Value) -> Value:
        """The units that `pack` needs for the keys, and again for the values."""
        return (context + CHUNK) * self.units

    def pack(self, key_at: RowAt, value_at: RowAt, context: Value, memory: Pointer) -> None:
        """Copies a context into units. A unit of keys spans columns, and a unit of values spans keys."""
        self.keys, self.values = memory, memory + self.room(context)
        for key in self.code.range((context + CHUNK - 1) // CHUNK * CHUNK, self.per_unit):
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
            (self.rows + lane * stride).store(self._query(query, lane))
        transpose(self.rows, self.queries, width, stride)
        self.peak.store(code.constant(-3e38, lanes=width))
        self.total.store(code.constant(0, lanes=width))
        for column in code.range(self.head_dim):
            (self.output + column * width).store(code.constant(0, lanes=width))

        self._add_chunks((self.seen + (width - 1)).load().cast("zext", "i64"))
        transpose(self.output, self.rows, self.padded, width)

    def result(self, lane: Value) -> Value:
        row = (self.rows + lane * self.padded).load(self.head_dim)
        return row * (self.code.constant(1) / (self.total + lane).load())

    def _values_in_unit(self) -> int:
        return per_unit(self.code, self.dtype)

    def _query(self, query: Pointer, lane: Value) -> Value:
        return as_units(query).load(self.units)

    def _add_chunks(self, keys: Value) -> None:
        code, width = self.code, self.width
        self._raise_peak(code.constant(0, "i64"), ROWS)
        for first, count in self._chunks(keys):
            self._soften(first, count)
            with code.when((self.added.load(width) > 2.0**HEAVIEST).any()):
                before = self.peak.load(width)
                self._raise_peak(first, count)
                self._rescale(exp2((before - self.peak.load(width)) * self.scale, torch.float32))
                self._soften(first, count)
            self.total.store(self.total.load(width) + self.added.load(width))
            self._weigh(first, count)

    def _chunks(self, keys: Value) -> Iterator[tuple[Value, Value]]:
        """A loop over each one's first key and count of keys, which is a multiple of `ROWS`."""
        for first in self.code.range(keys, CHUNK):
            yield first, (keys - first + (ROWS - 1)).at_most(CHUNK) & -ROWS

    def _scores(self, key: Value) -> list[list[Value]]:
        """Of a few keys from this one on, by key and then by register. Minus infinity where a query must not see it."""
        zeros = [[self.code.constant(0, lanes=self.lanes) for _ in self.columns]] * ROWS
        sums = self._product(zeros, self.keys + key * self.units, self.units, 1, self.queries, self.units)
        return self._masked(sums, key)

    def _masked(self, sums: list[list[Variable]], key: Value) -> list[list[Value]]:
        position = key.cast("trunc", "i32")
        with self.code.when(position + ROWS > self.seen.load()):
            for row, scores in enumerate(sums):
                for column, score in zip(self.columns, scores, strict=True):
                    score.set(score.get().where(position + row < (self.seen + column).load(self.lanes), -math.inf))
        return [[score.get() for score in scores] for scores in sums]

    def _raise_peak(self, first: Value, count: Value | int) -> None:
        for key in self.code.range(count, ROWS):
            for column, scores in zip(self.columns, zip(*self._scores(first + key), strict=True), strict=True):
                peak = self.peak + column
                peak.store(reduce(Value.at_least, scores, peak.load(self.lanes)))

    def _rescale(self, decay: Value) -> None:
        self.total.store(self.total.load(self.width) * decay)
        for row in (self.output + column * self.width for column in self.code.range(self.head_dim)):
            row.store(row.load(self.width) * decay)

    def _soften(self, first: Value, count: Value) -> None:
        """Stores the chunk's weights, and their sum in `added`."""
        self.added.store(self.code.constant(0, lanes=self.width))
        for key in self.code.range(count, ROWS):
            for column, scores in zip(self.columns, zip(*self._scores(first + key), strict=True), strict=True):
                peak, added = (self.peak + column).load(self.lanes), self.added + column
                weights = [exp2((score - peak) * self.scale, self.dtype) for score in scores]
                added.store(added.load(self.lanes) + ((weights[0] + weights[1]) + (weights[2] + weights[3])))
                for row in range(0, ROWS, self.per_unit):
                    unit = self._joined(weights[row : row + self.per_unit])
                    (self.weights + ((key + row) // self.per_unit * self.width + column)).store(unit)

    def _weigh(self, first: Value, count: Value) -> None:
        for top in self.code.range(self.head_dim, ROWS):
            places = [[self.output + ((top + row) * self.width + at) for at in self.columns] for row in range(ROWS)]
            earlier = [[place.load(self.lanes) for place in row] for row in places]
            values = self.values + (first // self.per_unit * self.head_dim + top)
            sums = self._product(earlier, values, 1, self.head_dim, self.weights, count // self.per_unit)
            for row, results in zip(places, sums, strict=True):
                for place, result in zip(row, results, strict=True):
                    place.store(result.get())

    def _product(
        self,
        initial: list[list[Value]],
        left: Pointer,
        row_stride: int,
        step_stride: int,
        right: Pointer,
        steps: Value | int,
    ) -> list[list[Variable]]:
        """`initial + left @ right`, in registers, where `left` is [rows, steps] and `right` is [steps, width]."""
        sums = [[Variable(value) for value in row] for row in initial]
        for step in self.code.range(steps):
            vectors = [(right + (step * self.width + at)).load(self.lanes) for at in self.columns]
            for row, totals in enumerate(sums):
                unit = (left + (step * step_stride + row * row_stride)).load().repeat(self.lanes)
                for total, vector in zip(totals, vectors, strict=True):
                    total.set(self._add_product(total.get(), vector, unit))
        return sums

    def _add_product(self, total: Value, vector: Value, unit: Value) -> Value:
        return multiply_units(total, vector, unit, self.dtype)

    def _joined(self, values: Sequence[Value]) -> Value:
        if self.per_unit == 1:
            return values[0]
        low, high = (value.cast("bitcast", "i32") + 0x8000 for value in values)
        upper = [lane + 1 + side * 2 * low.lanes for lane in range(0, 2 * low.lanes, 2) for side in range(2)]
        return low.cast("bitcast", "i16").pick(upper, high.cast("bitcast", "i16")).cast("bitcast", "float")
