"""The CPU's kernels. A panel is a few registers of outputs, and a span is a run of inputs that have one scale."""

from collections.abc import Iterator, Sequence

import torch

from tilewise_kernels.llvm.compiler import kernel
from tilewise_kernels.llvm.functions import activated, store_sum
from tilewise_kernels.llvm.language import Code, Pointer, Value, Variable
from tilewise_kernels.quantized.arithmetic import SHIFTS, Floats

SPAN = 128  # inputs at most
BLOCK = 96  # rows whose sums stay in the first cache, beside one span of a panel


@kernel
def product(
    code: Code,
    arithmetic: Floats,
    dtype: torch.dtype,
    scale_dtype: torch.dtype,
    panel: int,
    last: int,  # outputs in the last panel
    together: int,  # rows whose sums are in registers
    staged: bool,  # a span is decoded once, for all the rows of a block
    activation: str | None,
) -> None:
    x, out, residual = (code.tensor(dtype) for _ in range(3))
    words, zeros, bias = code.tensor(torch.int32), code.tensor(torch.uint8), code.tensor(torch.float32)
    scales = code.tensor(torch.float32 if scale_dtype == torch.float32 else torch.bfloat16)
    spans, span_count, width, groups, outputs = code.tensor(torch.int64), *(code.integer() for _ in range(4))
    span, panels = _Span(code, arithmetic, panel, staged), (outputs + panel - 1) // panel
    totals = code.buffer((BLOCK + together) * panel)

    for item in code.shared_range((code.rows + BLOCK - 1) // BLOCK * panels):
        own, top = item % panels, item // panels * BLOCK
        height = (code.rows - top).at_most(BLOCK)
        for row in code.range(height + together - 1):
            (totals + row * panel).store(code.constant(0, lanes=panel))

        for index in code.range(span_count):
            first, length, group = ((spans + (index * 3 + at)).load() for at in range(3))
            at_group = (own * groups + group) * panel
            span.begin(words + (own * (width // span.per_word) + first) * panel, length, zeros + at_group)
            for bunch in code.range(height, together):
                rows = [(top + bunch + at).at_most(code.rows - 1) for at in range(together)]
                sums = span.multiply([x + (row * width + first * span.per_word) for row in rows], width)
                own_scales = [_scales(scales + at_group + at, scale_dtype, arithmetic.lanes) for at in span.registers]
                for offset, own_sums in enumerate(sums):
                    for at, term, scale in zip(span.registers, own_sums, own_scales, strict=True):
                        total = totals + (bunch + offset) * panel + at
                        total.store(total.load(term.lanes) + term * scale)

        for row in code.range(height):
            y = activated((totals + row * panel).load(panel) + (bias + own * panel).load(panel), activation, dtype)
            for count, applies in [(panel, own < panels - 1), (last, own.equals(panels - 1))]:
                with code.when(applies):
                    store_sum(y.pick(range(count)), residual, out, (top + row) * outputs + own * panel)


class _Span:
    """Writes the code that multiplies some rows by one span of a panel."""

    def __init__(self, code: Code, arithmetic: Floats, panel: int, staged: bool) -> None:
        self.code, self.arithmetic, self.panel, self.lanes = code, arithmetic, panel, arithmetic.lanes
        self.registers, self.per_word = range(0, panel, self.lanes), len(SHIFTS[arithmetic.coding.bits])
        self.steps = self.per_word // arithmetic.inputs  # of a word
        self.stage = code.buffer(SPAN // arithmetic.inputs * panel, torch.int32) if staged else None

    def begin(self, words: Pointer, length: Value, zeros: Pointer) -> None:
        self.words, self.length = words, length
        self.zeros = [(zeros + at).load(self.lanes).cast("zext", "i32") for at in self.registers]
        if self.stage:
            for word in self.code.range(length):
                for step, vectors in enumerate(self._decoded(word)):
                    for at, vector in zip(self.registers, vectors, strict=True):
                        (self.stage + (word * self.steps + step) * self.panel + at).store(vector)

    def multiply(self, rows: list[Pointer], stride: Value) -> list[list[Value]]:
        """By row, then by register."""
        if len(rows) > 2:  # the next rows are too far apart for the processor to guess
            for row in rows:
                for at in range(0, SPAN, 64 // row.dtype.itemsize):
                    (row + stride * len(rows) + at).prefetch()
        if self.arithmetic.inputs == 1 and rows[0].dtype != torch.float32:
            rows = [self._widened(row) for row in rows]
        sums = [[Variable(self.code.constant(0, lanes=self.lanes)) for _ in self.registers] for _ in rows]
        for column, vectors in self._weights():
            for row, totals in zip(rows, sums, strict=True):
                for total, vector in zip(totals, vectors, strict=True):
                    total.set(self.arithmetic.multiply(total.get(), vector, row + column))
        return [[total.get() for total in totals] for totals in sums]

    def _widened(self, row: Pointer) -> Pointer:
        """One at a time, widening would take as long as multiplying."""
        floats = self.code.buffer(SPAN)
        for at in self.code.range(self.length * self.per_word, self.per_word):
            (floats + at).store((row + at).load(self.per_word))
        return floats

    def _weights(self) -> Iterator[tuple[Value, Sequence[Value]]]:
        """A loop over the steps: each one's first input, and its registers."""
        if self.stage:
            for step in self.code.range(self.length * self.steps):
                staged = self.stage + step * self.panel
                yield step * self.arithmetic.inputs, [(staged + at).load(self.lanes) for at in self.registers]
        else:
            for word in self.code.range(self.length):
                for offset, vectors in enumerate(self._decoded(word)):
                    yield (word * self.steps + offset) * self.arithmetic.inputs, vectors

    def _decoded(self, word: Value) -> list[tuple[Value, ...]]:
        """By step, then by register."""
        here = self.words + word * self.panel
        for at in range(0, self.panel, 16):
            (here + (SPAN // 4 * self.panel + at)).prefetch()
        loaded = ((here + at).load(self.lanes) for at in self.registers)
        return list(zip(*map(self.arithmetic.decode, loaded, self.zeros), strict=True))


def _scales(scales: Pointer, dtype: torch.dtype, lanes: int) -> Value:
    if dtype != torch.float16:
        return scales.load(lanes)
    bits = scales.load(lanes).cast("bitcast", "i32")  # the language has no float16, so these came as bfloat16
    return (bits >> 3 & 0x0FFFE000 | bits & -(2**31)).cast("bitcast", "float") * 2.0**112
