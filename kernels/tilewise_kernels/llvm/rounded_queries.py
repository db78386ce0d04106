"""Flash attention in integers, for bidirectional attention, where no query is kept from a key that sets a scale.

Each query and key has a scale, and so has each column of the values. Weights are relative to the greatest in their
chunk, which takes a pass over its scores first.
"""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import or_
from typing import NamedTuple

import torch

from tilewise_kernels.llvm.compiler import has_vnni
from tilewise_kernels.llvm.functions import add_pairs, add_quads, exp2, levels, magnitudes
from tilewise_kernels.llvm.language import Code, Pointer, RowAt, Value, Variable
from tilewise_kernels.llvm.queries import CHUNK, HEAVIEST, ROWS, Queries


class _Levels(NamedTuple):
    """The greatest integer that each operand is rounded to."""

    stored: int  # a key or a value
    query: int
    weight: int
    zero: int  # that is added to a query


class RoundedQueries(Queries):
    """In 8 bits. The instruction takes one operand without a sign. That is a weight, or a query with a zero added."""

    def __init__(self, code: Code, dtype: torch.dtype, head_dim: int) -> None:
        super().__init__(code, dtype, head_dim)
        self.most, self.bits = self._levels(), 32 // self.per_unit
        self.scores, self.value_scales = code.buffer(CHUNK * self.width), code.buffer(head_dim)
        self.query_scales, self.best, self.worth = (code.buffer(self.width) for _ in range(3))

    def room(self, context: Value) -> Value:
        return (context + CHUNK) * (self.units + 2)

    def pack(self, key_at: RowAt, value_at: RowAt, context: Value, memory: Pointer) -> None:
        """A key is followed by its scale, and by the sum that undoes the queries' zero."""
        code, head_dim, most = self.code, self.head_dim, self.most.stored
        self.keys, self.values = memory, memory + self.room(context)
        total, greatest = (Variable(code.constant(least, lanes=head_dim)) for least in (0, 1e-30))
        for key in code.range(context):
            for ahead, at in product((key_at(key + 8), value_at(key + 8)), range(0, head_dim, 32)):
                (ahead + at).prefetch(level=2)
            total.set(total.get() + key_at(key).load(head_dim))
            greater = magnitudes(greatest.get()).at_least(magnitudes(value_at(key).load(head_dim)))
            greatest.set(greater.cast("bitcast", "float"))
        mean = total.get() / context.cast("sitofp", "float")  # it adds the same to all scores of a query
        reach = self._reach_of_values(greatest.get(), value_at, context)
        inverse = code.constant(most) / reach
        self.value_scales.store(reach * (1 / most))

        for first in code.range((context + CHUNK - 1) // CHUNK * CHUNK, self.per_unit):
            for key in (first + offset for offset in code.range(self.per_unit)):
                (rounded, scale), place = self._rounded(key_at(key).load(head_dim) - mean, most), self._key(key)
                place.store(rounded.cast("trunc", f"i{self.bits}"))
                (place + self.units).store(scale)
                (place + self.units + 1).store(rounded.sum() * -self.most.zero)
            rows = (value_at(first + offset).load(head_dim) for offset in range(self.per_unit))
            unit = self._joined([levels(row * inverse) & 2**self.bits - 1 for row in rows])
            (self.values + first // self.per_unit * head_dim).store(unit)

    def result(self, lane: Value) -> Value:
        return super().result(lane) * self.value_scales.load(self.head_dim)

    def _values_in_unit(self) -> int:
        return 4

    def _levels(self) -> _Levels:
        return _Levels(127, 127, 255, 128) if has_vnni() else _Levels(127, 63, 127, 64)

    def _rounded(self, row: Value, most: int) -> tuple[Value, Value]:
        """Its levels, and the scale."""
        reach = self._reach(row)
        return levels(row * (self.code.constant(most) / reach)), reach * (1 / most)

    def _reach(self, row: Value) -> Value:
        """What the greatest level stands for in a query or a key."""
        return magnitudes(row).max().cast("bitcast", "float").at_least(1e-15)

    def _reach_of_values(self, greatest: Value, value_at: RowAt, context: Value) -> Value:
        """The same for each column of values, given their greatest magnitudes."""
        return greatest

    def _query(self, query: Pointer, lane: Value) -> Value:
        rounded, scale = self._rounded(query.load(self.head_dim), self.most.query)
        (self.query_scales + lane).store(scale * self.scale)
        return (rounded + self.most.zero).cast("trunc", f"i{self.bits}")

    def _add_chunks(self, keys: Value) -> None:
        code, width = self.code, self.width
        for first, count in self._chunks(keys):
            self._score(first, count)
            best, before = self.best.load(width) * self.query_scales.load(width), self.peak.load(width)
            with code.when((best - before > HEAVIEST).any()):
                self.peak.store(before.at_least(best))
                self._rescale(exp2(before - self.peak.load(width), torch.float32))
            self.worth.store(exp2(best - self.peak.load(width), torch.float32))
            self._soften(first, count)
            self._weigh(first, count)

    def _score(self, first: Value, count: Value) -> None:
        """Stores the chunk's scores and each query's best, all without the query's scale."""
        self.best.store(self.code.constant(-math.inf, lanes=self.width))
        for key in self.code.range(count, ROWS):
            notes = [self._key(first + key + row) + self.units for row in range(ROWS)]
            starts = [[(own + 1).view(torch.int32).load().repeat(self.lanes)] * len(self.columns) for own in notes]
            sums = self._product(starts, self._key(first + key), self.units + 2, 1, self.queries, self.units)
            scaled = [
                [Variable(total.get().cast("sitofp", "float") * own.load()) for total in totals]
                for totals, own in zip(sums, notes, strict=True)
            ]
            for column, scores in zip(self.columns, zip(*self._masked(scaled, first + key), strict=True), strict=True):
                (self.best + column).store(reduce(Value.at_least, scores, (self.best + column).load(self.lanes)))
                for row, score in enumerate(scores):
                    (self.scores + ((key + row) * self.width + column)).store(score)

    def _soften(self, first: Value, count: Value) -> None:
        code, top = self.code, math.log2(self.most.weight)
        rows, ones = range(self.per_unit), sum(1 << place for place in range(0, 32, self.bits))
        for column in code.range(self.width, self.lanes):
            best, scale = ((each + column).load(self.lanes) for each in (self.best, self.query_scales))
            added = Variable(code.constant(0, "i32", self.lanes))
            for key in code.range(count, self.per_unit):
                scores = ((self.scores + ((key + row) * self.width + column)).load(self.lanes) for row in rows)
                unit = self._joined([levels(exp2((score - best) * scale + top, torch.bfloat16)) for score in scores])
                (self.weights + (key // self.per_unit * self.width + column)).store(unit)
                added.set(self._add_product(added.get(), unit, code.constant(ones, "i32", self.lanes)))
            self._add(self.total + column, added.get(), column)

    def _weigh(self, first: Value, count: Value) -> None:
        zeros = [[self.code.constant(0, "i32", self.lanes) for _ in self.columns]] * ROWS
        for top in self.code.range(self.head_dim, ROWS):
            values = self.values + (first // self.per_unit * self.head_dim + top)
            sums = self._product(zeros, values, 1, self.head_dim, self.weights, count // self.per_unit)
            for row, totals in enumerate(sums):
                for column, total in zip(self.columns, totals, strict=True):
                    self._add(self.output + ((top + row) * self.width + column), total.get(), column)

    def _add(self, place: Pointer, sums: Value, column: Value | int) -> None:
        """At what this chunk's weights are worth."""
        place.store(place.load(self.lanes) + sums.cast("sitofp", "float") * (self.worth + column).load(self.lanes))

    def _add_product(self, total: Value, vector: Value, unit: Value) -> Value:
        return add_quads(total, vector, unit)

    def _joined(self, values: Sequence[Value]) -> Value:
        """None may have a bit set beyond its share of the unit."""
        return reduce(or_, (value << self.bits * index for index, value in enumerate(values)))

    def _key(self, key: Value) -> Pointer:
        return self.keys + key * (self.units + 2)


class FixedQueries(RoundedQueries):
    """In 16 bits, which AVX2 multiplies faster than floats.

    An outlier gets all of them. Norms and sums, and not the greatest levels, keep a result within 32 bits.
    """

    def _values_in_unit(self) -> int:
        return 2

    def _levels(self) -> _Levels:
        return _Levels(32_700, 32_700, 32_700, 0)  # with room for rounding, and for `exp2` to overshoot

    def _reach(self, row: Value) -> Value:
        return super()._reach(row).at_least(((row * row).sum() * 0.5).apply("sqrt"))

    def _reach_of_values(self, greatest: Value, value_at: RowAt, context: Value) -> Value:
        code, reach = self.code, Variable(greatest)
        for first in code.range(context, CHUNK):
            total = Variable(code.constant(0, lanes=self.head_dim))
            for key in code.range((context - first).at_most(CHUNK)):
                total.set(total.get() + value_at(first + key).load(self.head_dim).apply("fabs"))
            reach.set(reach.get().at_least(total.get() * 0.5))
        return reach.get()

    def _add_product(self, total: Value, vector: Value, unit: Value) -> Value:
        return add_pairs(total, vector, unit)
