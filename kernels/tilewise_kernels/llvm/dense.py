"""The matrix product, in float32 and, where the processor multiplies pairs, in bfloat16.

With few rows, oneDNN first waits for its weights and then computes. Here the next panel of weights is fetched evenly
while this one is used, so a step takes the longer of the two and not their sum.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewise_kernels import cpu
from tilewise_kernels.llvm import compiler
from tilewise_kernels.llvm.functions import activated, multiply_units, store_sum
from tilewise_kernels.llvm.language import Code, Pointer, Value, Variable

_BLOCK = 96  # rows that a thread copies together, and then runs over one panel after another
_LINE = 16  # units in a cache line


def pays(weight: Tensor) -> bool:
    """It has been tuned only on x86-64, and cannot match Intel's matrix units."""
    pairs = compiler.target().pairs and not cpu.has_amx()
    return compiler.takes(weight) and cpu.is_x86() and (weight.dtype == torch.float32 or pairs)


class Product:
    """A panel is two registers of outputs. A bunch is the rows whose sums for one panel fill most registers."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        (self._outputs, self._inputs), self._dtype, panel = weight.shape, weight.dtype, 2 * compiler.target().lanes
        self._padding, spare = -self._inputs % (_LINE * 4 // weight.itemsize), -self._outputs % panel
        padded = F.pad(weight, (0, self._padding, 0, spare)) if self._padding or spare else weight.contiguous()
        units = padded.view(torch.int32).unflatten(0, (-1, panel))
        self._panels = units.transpose(1, 2).contiguous()  # [panels, units of inputs, outputs]
        self._bias = F.pad((weight.new_zeros(len(weight)) if bias is None else bias.detach()).float(), (0, spare))

    def __call__(self, x: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
        """`activation` is one of `FUSED`, or None."""
        *leading, inputs = x.shape
        if inputs != self._inputs or x.dtype != self._dtype:
            raise ValueError(f"rows of {inputs} {x.dtype} values, but the layer takes {self._inputs} in {self._dtype}")
        out = x.new_empty((*leading, self._outputs))
        if residual is not None and (residual.shape != out.shape or residual.dtype != out.dtype):
            return self(x, activation, None) + residual
        x = (F.pad(x, (0, self._padding)) if self._padding else x).contiguous()
        added = None if residual is None else residual.contiguous()
        rows = math.prod(leading)
        # Every block reads all the weights, so the rows that would make just two are one.
        blocks = -(-rows // _BLOCK) if rows > 2 * _BLOCK else 1
        threads = compiler.threads_for(rows * inputs * self._outputs // 4)
        _product(self._dtype, activation)(
            threads,
            rows,
            *(x.data_ptr(), out.data_ptr(), 0 if added is None else added.data_ptr()),
            *(self._panels.data_ptr(), self._bias.data_ptr()),
            *(blocks, threads // math.gcd(blocks, threads), self._panels.shape[1] // _LINE, self._outputs),
        )
        return out


@compiler.kernel
def _product(code: Code, dtype: torch.dtype, activation: str | None) -> None:
    x, out, residual = code.tensor(torch.float32), code.tensor(dtype), code.tensor(dtype)
    weights, bias = code.tensor(torch.float32), code.tensor(torch.float32)
    blocks, parts, lines, outputs = (code.integer() for _ in range(4))
    rows, tile = code.rows, _Tile(code, dtype, lines)
    panels, bunches = (outputs + tile.width - 1) // tile.width, (rows + tile.height - 1) // tile.height
    bunch_size, panel_size, edge = lines * (_LINE * tile.height), lines * (_LINE * tile.width), code.buffer(tile.width)

    with code.heap((bunches + blocks - 1) // blocks * bunch_size) as copy:  # [bunches, lines, rows, units]
        for item in code.shared_range(blocks * parts):
            first, count = _share(bunches, blocks, item // parts)
            for row in code.range(count * tile.height):
                source = x + (first * tile.height + row).at_most(rows - 1) * lines * _LINE
                target = copy + (row // tile.height * bunch_size + row % tile.height * _LINE)
                for line in code.range(lines):
                    (target + line * (tile.height * _LINE)).store((source + line * _LINE).load(_LINE))

            start, length = _share(panels, parts, item % parts)
            for panel in (start + index for index in code.range(length)):
                own, left = weights + panel * panel_size, panel * tile.width
                for bunch in code.range(count):
                    top = (first + bunch) * tile.height
                    height, width = (rows - top).at_most(tile.height), (outputs - left).at_most(tile.width)
                    for row in code.range(height):
                        for matrix in (out, residual):  # fetching from no address is harmless
                            (matrix + ((top + row) * outputs + left)).prefetch(level=2)
                    ahead = own + (panel_size + panel_size * bunch // count)
                    tile.multiply(copy + bunch * bunch_size, own, height, ahead, count)

                    for row in code.range(height):
                        y = (tile.sums + row * tile.width).load(tile.width) + (bias + left).load(tile.width)
                        y, place = activated(y, activation, dtype), (top + row) * outputs + left
                        with code.when(width.equals(tile.width)):
                            store_sum(y, residual, out, place)
                        with code.when(width < tile.width):
                            edge.store(y)
                            for column in code.range(width):
                                store_sum((edge + column).load(), residual, out, place + column)


def _share(total: Value, parts: Value, index: Value) -> tuple[Value, Value]:
    """The start and length of one of nearly equal parts."""
    start = total * index // parts
    return start, total * (index + 1) // parts - start


class _Tile:
    """Writes the code that multiplies a bunch by a panel."""

    def __init__(self, code: Code, dtype: torch.dtype, lines: Value) -> None:
        self.code, self.dtype, self.lines, self.lanes = code, dtype, lines, code.target.lanes
        self.height, self.width = code.target.registers * 3 // 8, 2 * self.lanes
        self.sums = code.buffer(self.height * self.width)

    def multiply(self, bunch: Pointer, panel: Pointer, rows: Value, ahead: Pointer, bunches: Value) -> None:
        """Meanwhile it fetches, from `ahead` on, its share of a panel that this many bunches fetch between them."""
        for fewer, most in pairwise((0, 1, *range(self.height // 3, self.height + 1, self.height // 3))):
            with self.code.when((rows > fewer) & (rows < most + 1)):
                self._multiply(bunch, panel, most, ahead, (bunches + self.lanes - 1) // bunches)

    def _multiply(self, bunch: Pointer, panel: Pointer, rows: int, ahead: Pointer, pace: Value) -> None:
        code, lanes = self.code, self.lanes
        sums = [[Variable(code.constant(0, lanes=lanes)) for _ in range(2)] for _ in range(rows)]
        for line in code.range(self.lines):
            for step in code.range(_LINE):
                registers = [(line * _LINE + step) * 2 + half for half in range(2)]
                weights = [(panel + register * lanes).load(lanes) for register in registers]
                for register in registers[: max(1, self.width // _LINE)]:
                    (ahead + register * pace).prefetch(level=2)
                for row, totals in enumerate(sums):
                    unit = (bunch + (line * (self.height * _LINE) + step) + row * _LINE).load().repeat(lanes)
                    for total, weight in zip(totals, weights, strict=True):
                        total.set(multiply_units(total.get(), weight, unit, self.dtype))
        for index, total in enumerate(total for totals in sums for total in totals):
            (self.sums + index * lanes).store(total.get())
