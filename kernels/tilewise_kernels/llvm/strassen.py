"""The fixed-point product with an eighth fewer multiplications, for processors where Winograd's identity does not pay.

Strassen multiplies two matrices of four quarters each by seven products of the quarters' sums. In integers that is
exact, whatever the scales of the rows that are summed, so the result has the bits of the plain product.

Here a bunch of twice the plain height meets two panels, and the inputs are halved within each line.
"""

from itertools import product

import torch

from tilewise_kernels.llvm.dense import LINE, Tile
from tilewise_kernels.llvm.fixed import FixedTile, pairs, takes_identity
from tilewise_kernels.llvm.language import Code, Pointer, RowAt, Value
from tilewise_kernels.llvm.spans import spans

_LEAST_OUTPUTS = 256  # that repay summing the inputs
_ROWS, _STEPS = 6, LINE // 2  # of a quarter, in one line
_CACHED = 3 * 2**20  # bytes of a block's sums, about a core's share of the last cache

# Each tuple is a sum, in which a negative term is subtracted. Quarters count from 1 in reading order.
_LEFT = [(1, 4), (3, 4), (1,), (4,), (1, 2), (3, -1), (2, -4)]
_RIGHT = [(1, 4), (1,), (2, -4), (3, -1), (4,), (1, 2), (3, 4)]
_RESULT = [(1, 4, -5, 7), (3, 5), (2, 4), (1, -2, 3, 6)]  # each quarter, from the products
_PRODUCTS = len(_LEFT)


class StrassenTile(FixedTile):
    """A bunch's sums follow its notes, by span, product and row. The panels' sums are made anew for each block."""

    abreast = 2
    plain: type[Tile] = FixedTile
    least_rows = 65  # that repay summing the weights
    most_inputs: float = 4096  # beyond them, the sums leave the cache

    def __init__(self, code: Code, dtype: torch.dtype, lines: Value) -> None:
        super().__init__(code, dtype, lines)
        self._products = code.buffer(_PRODUCTS * _ROWS * self.width, torch.int32)

    @classmethod
    def for_share(cls, rows: int, inputs: int, outputs: int) -> type[Tile]:
        pays = rows >= cls.least_rows and outputs >= _LEAST_OUTPUTS and inputs <= cls.most_inputs
        return cls if pays and not takes_identity() else cls.plain

    @classmethod
    def block(cls, lines: int) -> int:
        return max(super().block(lines), _CACHED // (max(lines, 1) * _PRODUCTS * LINE))

    def heights(self) -> tuple[int, ...]:
        return (2 * _ROWS,)

    def bunch_size(self) -> Value:
        return super().bunch_size() + self.lines * (_PRODUCTS * _ROWS * _STEPS)

    def room(self) -> Value:
        return self.lines * (_PRODUCTS * _STEPS * self.width)

    def copy(self, row_at: RowAt, bunch: Pointer) -> None:
        super().copy(row_at, bunch)
        for _, first, count in spans(self.lines, self.span):
            for row in self.code.range(_ROWS):
                lefts = [self._left(bunch, index, first, count) + row * count * _STEPS for index in range(_PRODUCTS)]
                for line in self.code.range(count):
                    own = bunch + ((first + line) * self.height + row) * LINE
                    corners = product((0, _ROWS * LINE), (0, _STEPS))
                    quarters = [pairs((own + (top + later)).load(_STEPS)) for top, later in corners]
                    for left, terms in zip(lefts, _LEFT, strict=True):
                        (left + line * _STEPS).store(_sum(terms, quarters))

    def begin(self, panel: Pointer, size: Value, room: Pointer) -> None:
        self._both, self._room = (panel, panel + size), room
        for line in self.code.range(self.lines):
            rights = [self._right(index, line) for index in range(_PRODUCTS)]
            for step in self.code.range(_STEPS):
                quarters = []
                for later, own in product((0, _STEPS), self._both):
                    self._panel = own
                    low, high = self._weights(line, step + later)
                    quarters.append(pairs(low.pick(range(self.width), high)))
                for right, terms in zip(rights, _RIGHT, strict=True):
                    (right + step * self.width).store(_sum(terms, quarters))

    def _multiply(self, rows: int) -> None:
        self.sums.store(self.code.constant(0, lanes=rows * self.abreast * self.width))
        for span, first, count in spans(self.lines, self.span):
            for index in self.code.range(_PRODUCTS):
                self._multiply_sums(index, first, count)
            for row in self.code.range(_ROWS):
                for at in (0, self.lanes):
                    self._add_quarters(span, row, at)

    def _multiply_sums(self, index: Value, first: Value, count: Value) -> None:
        """One of the products, over a span. It is one flat loop, since AVX2 has no time to spare for counting."""
        steps, sums = count * _STEPS, self._start([self.code.constant(0, "i32")] * _ROWS)
        left, right = self._left(self._bunch, index, first, count), self._right(index, first)
        *rows, following = (left + steps * row for row in range(_ROWS + 1))
        ahead = self._ahead + (first * _PRODUCTS + index * count) * _STEPS * self._pace
        for even in self.code.range(steps, 2):
            (following + even * _ROWS).prefetch()
            (ahead + even * self._pace).prefetch(level=2)
            for odd in range(2):
                own = right + even * self.width + odd * self.width
                weights = [(own + at).load(self.lanes) for at in (0, self.lanes)]
                self._add_products(sums, weights, (row + even + odd for row in rows))
        self._store(sums, self._products + index * (_ROWS * self.width))

    def _add_quarters(self, span: Value, row: Value, at: int) -> None:
        """One register of each, from a span's products."""
        own = self._products + (row * self.width + at)
        products = [(own + index * _ROWS * self.width).load(self.lanes) for index in range(_PRODUCTS)]
        for terms, (top, side) in zip(_RESULT, product((0, _ROWS), range(self.abreast)), strict=True):
            self._panel, notes = self._both[side], self._notes(self._bunch, span) + (row + top) * LINE
            place = self.sums + (((row + top) * self.abreast + side) * self.width + at)
            self._add_scaled(place, _sum(terms, products), notes, span, at)

    def _left(self, bunch: Pointer, index: Value | int, first: Value, count: Value) -> Pointer:
        return bunch + (super().bunch_size() + (first * _PRODUCTS + count * index) * (_ROWS * _STEPS))

    def _right(self, index: Value | int, line: Value) -> Pointer:
        return self._room + (self.lines * index + line) * (_STEPS * self.width)


def _sum(terms: tuple[int, ...], parts: list[Value]) -> Value:
    total = parts[terms[0] - 1]
    for term in terms[1:]:
        total = total + parts[term - 1] if term > 0 else total - parts[-term - 1]
    return total
