"""The matrix product, in float32 and bfloat16.

With few rows, oneDNN first waits for its weights and then computes. Here the next panel of weights is fetched evenly
while this one is used, so a step takes the longer of the two and not their sum.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewise_kernels import cpu
from tilewise_kernels.llvm import compiler
from tilewise_kernels.llvm.functions import activated, as_units, halves, multiply_units, store_sum
from tilewise_kernels.llvm.language import Code, Pointer, RowAt, Value, Variable

_BLOCK = 96  # rows
_NEAR = 384  # units ahead that a lone bunch fetches with AVX2. On Zen 3 that is a tenth faster than a whole panel.
LINE = 16  # units in a cache line

type Sums = list[list[Variable]]  # by row, then by register


def pays(weight: Tensor) -> bool:
    return compiler.takes(weight) and serves(weight.dtype)


def serves(dtype: torch.dtype) -> bool:
    """It has been tuned only on x86-64, and cannot match Intel's matrix units."""
    return cpu.is_x86() and (dtype == torch.float32 or (dtype == torch.bfloat16 and not cpu.has_amx()))


def tile_for(weights: torch.dtype, inputs: torch.dtype) -> "type[Tile]":
    native = weights == torch.float32 or (inputs == torch.bfloat16 and compiler.target().pairs)
    return Tile if native else UnpackingTile


class Tile:
    """Writes the code that multiplies a bunch, [lines, rows, units], by a panel, [units, outputs].

    A panel is two registers of outputs. A bunch is the rows whose sums for one panel fill most registers.
    """

    packing = 1  # the units of a weight that 32 bits of a panel hold
    abreast = 1  # panels that it takes at once: one or two

    def __init__(self, code: Code, dtype: torch.dtype, lines: Value) -> None:
        self.code, self.dtype, self.lines, self.lanes = code, dtype, lines, code.target.lanes
        self.height, self.width = self.heights()[-1], 2 * self.lanes
        self.sums = code.buffer(self.height * self.abreast * self.width)

    @classmethod
    def for_share(cls, rows: int, inputs: int, outputs: int) -> "type[Tile]":
        """The fastest for one thread's share of a product, of those that give the same bits from the same panels."""
        return cls

    @classmethod
    def block(cls, lines: int) -> int:
        """The most rows that a thread copies together, and then runs over one panel after another."""
        return _BLOCK

    @classmethod
    def inputs_per_line(cls, weight: Tensor) -> int:
        return LINE * 4 // (weight.itemsize * cls.packing)

    @classmethod
    def panels(cls, weight: Tensor, scales: Tensor | None) -> Tensor:
        """From a weight of whole panels and lines and each output's scales, to int32 [panels, units, outputs]."""
        return by_panel(weight.view(torch.int32))

    def bunch_size(self) -> Value:
        return self.lines * (LINE * self.height)

    def room(self) -> Value | int:
        """The units that `begin` needs."""
        return 0

    def heights(self) -> tuple[int, ...]:
        """The numbers of rows that have code of their own. The last is a whole bunch."""
        third = self.code.target.registers // 8
        return (1, third, 2 * third, 3 * third)

    def copy(self, row_at: RowAt, bunch: Pointer) -> None:
        for row in self.code.range(self.height):
            self._copy_row(row_at(row), bunch + row * LINE)

    def begin(self, panel: Pointer, size: Value, room: Pointer) -> None:
        """The next bunches are for this panel, of so many units."""
        self._panel = panel

    def multiply(self, bunch: Pointer, rows: Value, ahead: Pointer, bunches: Value) -> None:
        """Meanwhile it fetches, from `ahead` on, its share of a panel that this many bunches fetch between them."""
        self._bunch, self._ahead, self._pace = bunch, ahead, (bunches + self.lanes - 1) // bunches
        for fewer, most in pairwise((0, *self.heights())):
            with self.code.when((rows > fewer) & (rows < most + 1)):
                self._multiply(most)

    def result(self, row: Value) -> Value:
        return (self.sums + row * (self.abreast * self.width)).load(self.abreast * self.width)

    def _copy_row(self, row: Pointer, target: Pointer) -> None:
        for line in self.code.range(self.lines):
            (target + line * (self.height * LINE)).store((as_units(row) + line * LINE).load(LINE))

    def _multiply(self, rows: int) -> None:
        sums = self._start([self.code.constant(0)] * rows)
        for line in self.code.range(self.lines):
            self._add_line(sums, line)
        self._store(sums, self.sums)

    def _start(self, initial: list[Value]) -> Sums:
        return [[Variable(value.repeat(self.lanes)) for _ in range(2)] for value in initial]

    def _add_line(self, sums: Sums, line: Value) -> None:
        for step in self.code.range(LINE):
            for register in range(max(1, self.width // LINE)):
                self._prefetch((line * LINE + step) * 2 + register)
            self._add_step(sums, line, step)

    def _add_step(self, sums: Sums, line: Value, step: Value, later: int = 0) -> None:
        units = (self._unit(line, step, row, later) for row in range(len(sums)))
        self._add_products(sums, self._weights(line, step, later), units)

    def _add_products(self, sums: Sums, weights: list[Value], units: Iterable[Pointer]) -> None:
        for totals, place in zip(sums, units, strict=True):
            unit = place.load().repeat(self.lanes)
            for total, weight in zip(totals, weights, strict=True):
                total.set(self._add_product(total.get(), weight, unit))

    def _add_product(self, total: Value, weights: Value, unit: Value) -> Value:
        return multiply_units(total, weights, unit, self.dtype)

    def _store(self, sums: Sums, target: Pointer) -> None:
        for index, total in enumerate(chain.from_iterable(sums)):
            (target + index * self.lanes).store(total.get())

    def _prefetch(self, registers: Value) -> None:
        """Keeps pace with so many registers of this panel."""
        (self._ahead + registers * self._pace // self.packing).prefetch(level=2)

    def _weights(self, line: Value, step: Value, later: int = 0) -> list[Value]:
        """At one step of a line, or of the line that comes so much `later`."""
        unit = self._panel + (line * LINE + step) * self.width
        return [(unit + (later * LINE * self.width + at)).load(self.lanes) for at in (0, self.lanes)]

    def _unit(self, line: Value, step: Value, row: int, later: int = 0) -> Pointer:
        unit = self._bunch + (line * (self.height * LINE) + step)
        return unit + (later * self.height + row) * LINE


class UnpackingTile(Tile):
    """Multiplies in float32, by weights that stay bfloat16 until they are in a register.

    The two halves of 32 bits belong to the panel's two registers.
    """

    packing = 2

    @classmethod
    def panels(cls, weight: Tensor, scales: Tensor | None) -> Tensor:
        pairs = weight.unflatten(0, (-1, 2, compiler.target().lanes)).permute(0, 3, 2, 1).contiguous()
        return pairs.view(len(pairs), pairs.shape[1] // 2, 4 * pairs.shape[2]).view(torch.int32)

    def _weights(self, line: Value, step: Value, later: int = 0) -> list[Value]:
        return halves((self._panel + ((line + later) * LINE + step) * self.lanes).load(self.lanes))


class Product:
    def __init__(
        self,
        weight: Tensor,  # [outputs, inputs]
        bias: Tensor | None,
        tile: type[Tile] = Tile,
        dtype: torch.dtype | None = None,  # of inputs and outputs, if it is not the weight's
        scales: Tensor | None = None,  # 32-bit [outputs, any], of a weight that is codes, as the tile reads them
    ) -> None:
        (self._outputs, self._inputs), self._dtype, self._tile = weight.shape, dtype or weight.dtype, tile
        per_line = tile.inputs_per_line(weight)
        self._lines, padding = -(-self._inputs // per_line), -self._inputs % per_line
        self._padded = self._inputs + padding
        spare = -self._outputs % (tile.abreast * 2 * compiler.target().lanes)
        padded = F.pad(weight, (0, padding, 0, spare)) if padding or spare else weight.contiguous()
        self._panels = tile.panels(padded, None if scales is None else F.pad(scales, (0, 0, 0, spare)))
        self._bias = F.pad((weight.new_zeros(len(weight)) if bias is None else bias.detach()).float(), (0, spare))
        self.nbytes = self._panels.nbytes + self._bias.nbytes

    def __call__(self, x: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
        """`activation` is one of `FUSED`, or None."""
        *leading, inputs = x.shape
        if inputs != self._inputs or x.dtype != self._dtype:
            raise ValueError(f"rows of {inputs} {x.dtype} values, but the layer takes {self._inputs} in {self._dtype}")
        out = x.new_empty((*leading, self._outputs))
        if residual is not None and (residual.shape != out.shape or residual.dtype != out.dtype):
            return self(x, activation, None) + residual
        x = x.contiguous()
        added = None if residual is None else residual.contiguous()
        rows = math.prod(leading)
        threads = compiler.threads_for(rows * inputs * self._outputs // 4)
        blocks, parts = _cut(rows, threads, self._tile.block(self._lines))
        tile = self._tile.for_share(rows // blocks, inputs, self._outputs // parts)
        if tile is not self._tile:
            blocks, parts = _cut(rows, threads, tile.block(self._lines))
        product(tile, self._dtype, activation)(
            threads,
            rows,
            *(x.data_ptr(), out.data_ptr(), 0 if added is None else added.data_ptr()),
            *(self._panels.data_ptr(), self._bias.data_ptr()),
            *(blocks, parts, self._lines, self._panels.shape[1]),
            *(inputs, self._padded, self._outputs),
        )
        return out


def by_panel(values: Tensor) -> Tensor:  # [outputs, any] -> [panels, any, outputs]
    return values.unflatten(0, (-1, 2 * compiler.target().lanes)).transpose(1, 2).contiguous()


def _cut(rows: int, threads: int, most: int) -> tuple[int, int]:
    """Into blocks of rows and parts of the outputs. Each block reads all the weights, and each part copies its rows."""
    if rows <= 2 * _BLOCK:
        return 1, threads
    fewest = max(-(-rows // most), min(threads, rows // _BLOCK))
    even = (blocks for blocks in range(fewest, 2 * fewest) if blocks % threads == 0 or threads % blocks == 0)
    blocks = next(even, fewest)
    return blocks, threads // math.gcd(blocks, threads)


@compiler.kernel
def product(code: Code, kind: type[Tile], dtype: torch.dtype, activation: str | None) -> None:
    x, out, residual = (code.tensor(dtype) for _ in range(3))
    weights, bias = code.tensor(torch.float32), code.tensor(torch.float32)
    blocks, parts, lines, units, inputs, padded, outputs = (code.integer() for _ in range(7))
    rows, tile = code.rows, kind(code, dtype, lines)
    wide = tile.abreast * tile.width
    panels, bunches = (outputs + wide - 1) // wide, (rows + tile.height - 1) // tile.height
    bunch_size, panel_size = tile.bunch_size(), units * wide
    block_size, edge = (bunches + blocks - 1) // blocks * bunch_size, code.buffer(wide)

    with code.heap(block_size + tile.room()) as copy, _rows_in_whole_lines(x, rows, inputs, padded) as row_at:
        for item in code.shared_range(blocks * parts):
            first, count = _share(bunches, blocks, item // parts)
            for bunch in code.range(count):
                tile.copy(partial(row_at, (first + bunch) * tile.height), copy + bunch * bunch_size)

            lead = panel_size.where(count > 1, _NEAR) if compiler.has_avx2_registers() else panel_size
            start, length = _share(panels, parts, item % parts)
            for panel in (start + index for index in code.range(length)):
                own, left = weights + panel * panel_size, panel * wide
                tile.begin(own, units * tile.width, copy + block_size)
                for bunch in code.range(count):
                    top = (first + bunch) * tile.height
                    height, width = (rows - top).at_most(tile.height), (outputs - left).at_most(wide)
                    for row in code.range(height):
                        for matrix in (out, residual):  # fetching from no address is harmless
                            (matrix + ((top + row) * outputs + left)).prefetch(level=2)
                    ahead = own + (lead + panel_size * bunch // count)
                    tile.multiply(copy + bunch * bunch_size, height, ahead, count)

                    for row in code.range(height):
                        y = activated(tile.result(row) + (bias + left).load(wide), activation, dtype)
                        place = (top + row) * outputs + left
                        with code.when(width.equals(wide)):
                            store_sum(y, residual, out, place)
                        with code.when(width < wide):
                            edge.store(y)
                            for column in code.range(width):
                                store_sum((edge + column).load(), residual, out, place + column)


@contextmanager
def _rows_in_whole_lines(
    x: Pointer, rows: Value, inputs: Value, padded: Value
) -> Iterator[Callable[[Value, Value], Pointer]]:
    """Gives a row by a bunch's top and a place in it, until the next is asked for. The last stands for any beyond."""
    code = rows.code
    with code.heap(padded) as room:
        spare = room.view(x.dtype)
        for column in code.range(padded - inputs):
            (spare + inputs + column).store(code.constant(0))

        def row_at(top: Value, row: Value) -> Pointer:
            own = x + (top + row).at_most(rows - 1) * inputs
            with code.when(inputs < padded):
                spare.copy_from(own, inputs)
            return Pointer(spare.address.where(inputs < padded, own.address), x.dtype)

        yield row_at


def _share(total: Value, parts: Value, index: Value) -> tuple[Value, Value]:
    """The start and length of one of nearly equal parts."""
    start = total * index // parts
    return start, total * (index + 1) // parts - start
