"""The bfloat16 matrix product, for processors that multiply pairs.

With few rows, oneDNN first waits for its weights and then computes. Here the next panel of weights is fetched evenly
while this one is used, so a step takes the longer of the two and not their sum.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewise_kernels import cpu
from tilewise_kernels.llvm.compiler import kernel, takes, target, threads_for
from tilewise_kernels.llvm.functions import activated, multiply_pairs
from tilewise_kernels.llvm.language import Code, Pointer, Value, Variable

_LANES = 16
_PANEL = 32  # outputs: two registers
_BUNCH = 12  # rows whose sums are in registers
_BLOCK = 8  # bunches that a thread copies together, and then runs over one panel after another
_LINE = 32  # inputs in a cache line


def pays(weight: Tensor) -> bool:
    return takes(weight) and weight.dtype == torch.bfloat16 and target().pairs and not cpu.has_amx()


class Product:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._outputs, self._inputs = weight.shape
        self._padding, spare = -self._inputs % _LINE, -self._outputs % _PANEL
        padded = F.pad(weight, (0, self._padding, 0, spare)) if self._padding or spare else weight.contiguous()
        pairs = padded.view(torch.int32).unflatten(0, (-1, _PANEL))
        self._panels = pairs.transpose(1, 2).contiguous()  # [panels, pairs of inputs, outputs]
        self._bias = torch.zeros(len(padded)) if bias is None else F.pad(bias.detach().float(), (0, spare))

    def __call__(self, x: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
        """`activation` is one of `FUSED`, or None."""
        *leading, inputs = x.shape
        if inputs != self._inputs or x.dtype != torch.bfloat16:
            raise ValueError(f"rows of {inputs} {x.dtype} values, but the layer takes {self._inputs} in bfloat16")
        out = x.new_empty((*leading, self._outputs))
        if residual is not None and (residual.shape != out.shape or residual.dtype != out.dtype):
            return self(x, activation, None) + residual
        x = (F.pad(x, (0, self._padding)) if self._padding else x).contiguous()
        added = None if residual is None else residual.contiguous()
        rows = math.prod(leading)
        # Every block reads all the weights, so the rows that would make just two are one.
        blocks = -(-rows // (_BUNCH * _BLOCK)) if rows > 2 * _BUNCH * _BLOCK else 1
        threads = threads_for(rows * inputs * self._outputs // 4)
        _product(activation)(
            threads,
            rows,
            *(x.data_ptr(), out.data_ptr(), 0 if added is None else added.data_ptr()),
            *(blocks, threads // math.gcd(blocks, threads)),
            *(self._panels.data_ptr(), self._bias.data_ptr(), inputs + self._padding, self._outputs),
        )
        return out


@kernel
def _product(code: Code, activation: str | None) -> None:
    x, out, residual = (code.tensor(torch.bfloat16) for _ in range(3))
    rows, blocks, parts = code.rows, code.integer(), code.integer()
    weights, bias, inputs, outputs = (
        code.tensor(torch.float32),
        code.tensor(torch.float32),
        code.integer(),
        code.integer(),
    )
    lines, panels, bunches = inputs // _LINE, (outputs + _PANEL - 1) // _PANEL, (rows + _BUNCH - 1) // _BUNCH
    sums, edge = code.buffer(_BUNCH * _PANEL), code.buffer(_PANEL)

    with code.heap(
        (bunches + blocks - 1) // blocks * lines * (_BUNCH * _LANES)
    ) as copy:  # [bunches, lines, rows, pairs]
        for item in code.shared_range(blocks * parts):
            first, count = _share(bunches, blocks, item // parts)
            for row in code.range(count * _BUNCH):
                source = (x + (first * _BUNCH + row).at_most(rows - 1) * inputs).view(torch.float32)
                for line in code.range(lines):
                    place = ((row // _BUNCH * lines + line) * _BUNCH + row % _BUNCH) * _LANES
                    (copy + place).store((source + line * _LANES).load(_LANES))

            start, length = _share(panels, parts, item % parts)
            for panel in (start + index for index in code.range(length)):
                own, size = weights + panel * inputs * _LANES, inputs * _LANES
                for bunch in code.range(count):
                    top, ahead = (first + bunch) * _BUNCH, own + (size + size * bunch // count)
                    height = (rows - top).at_most(_BUNCH)
                    for row in code.range(height):
                        for matrix in (out, residual):  # fetching from no address is harmless
                            (matrix + ((top + row) * outputs + panel * _PANEL)).prefetch(level=2)
                    for fewer, most in ((0, 1), (1, 4), (4, 8), (8, _BUNCH)):
                        with code.when((height > fewer) & (height < most + 1)):
                            left = copy + bunch * lines * (_BUNCH * _LANES)
                            _multiply(code, left, own, lines, most, sums, ahead, (count + _LANES - 1) // count)

                    width = (outputs - panel * _PANEL).at_most(_PANEL)
                    for row in code.range(height):
                        y = (sums + row * _PANEL).load(_PANEL) + (bias + panel * _PANEL).load(_PANEL)
                        y, place = activated(y, activation, torch.bfloat16), (top + row) * outputs + panel * _PANEL
                        with code.when(width.equals(_PANEL)):
                            _store(code, y, out, residual, place)
                        with code.when(width < _PANEL):
                            edge.store(y)
                            for column in code.range(width):
                                _store(code, (edge + column).load(), out, residual, place + column)


def _share(total: Value, parts: Value, index: Value) -> tuple[Value, Value]:
    """The start and length of one of nearly equal parts."""
    start = total * index // parts
    return start, total * (index + 1) // parts - start


def _multiply(
    code: Code, left: Pointer, panel: Pointer, lines: Value, rows: int, out: Pointer, ahead: Pointer, pace: Value
) -> None:
    """Meanwhile it fetches from `ahead` on, `pace` pairs further for each register of weights that it reads."""
    sums = [[Variable(code.constant(0, lanes=_LANES)) for _ in range(2)] for _ in range(rows)]
    for line in code.range(lines):
        for step in code.range(_LANES):
            registers = [(line * _LANES + step) * 2 + half for half in range(2)]
            weights = [(panel + register * _LANES).load(_LANES) for register in registers]
            for register in registers:
                (ahead + register * pace).prefetch(level=2)
            for row, totals in enumerate(sums):
                pair = (left + (line * (_BUNCH * _LANES) + step) + row * _LANES).load().repeat(_LANES)
                for total, weight in zip(totals, weights, strict=True):
                    total.set(multiply_pairs(total.get(), weight, pair))
    for index, total in enumerate(total for totals in sums for total in totals):
        (out + index * _LANES).store(total.get())


def _store(code: Code, y: Value, out: Pointer, residual: Pointer, place: Value) -> None:
    result = Variable(y)
    with code.when(residual.given()):
        result.set(y + (residual + place).load(y.lanes))
    (out + place).store(result.get())
