"""The CPU's kernels. A tile is a few registers of outputs, and a span is a run of inputs that have one scale."""

import torch

from tilewise_kernels.llvm.compiler import kernel
from tilewise_kernels.llvm.functions import activated
from tilewise_kernels.llvm.language import Code, Pointer, Value, Variable
from tilewise_kernels.quantized.arithmetic import SHIFTS, Floats, Quads

SPAN = 128  # inputs at most
BLOCK = 96  # rows whose sums stay in the first cache, beside one span of a tile


@kernel
def product(
    code: Code,
    arithmetic: Floats,
    dtype: torch.dtype,
    scale_dtype: torch.dtype,
    tile: int,
    last: int,  # outputs in the last tile
    together: int,  # rows whose sums are in registers
    staged: bool,  # a span is decoded once, for all the rows of a block
    activation: str | None,
) -> None:
    rounded = isinstance(arithmetic, Quads)
    x, factors = code.tensor(torch.int8 if rounded else dtype), code.tensor(torch.float32)
    out, residual, has_residual, rows = code.tensor(dtype), code.tensor(dtype), code.integer(), code.rows
    words, zeros, bias = code.tensor(torch.int32), code.tensor(torch.uint8), code.tensor(torch.float32)
    scales = code.tensor(torch.float32 if scale_dtype == torch.float32 else torch.bfloat16)
    spans, span_count, width, groups, outputs = code.tensor(torch.int64), *(code.integer() for _ in range(4))

    lanes, per_word = arithmetic.lanes, len(SHIFTS[arithmetic.coding.bits])
    steps, registers, tiles = per_word // arithmetic.inputs, range(0, tile, lanes), (outputs + tile - 1) // tile
    totals = code.buffer((BLOCK + together) * tile)
    stage = code.buffer(SPAN // arithmetic.inputs * tile, torch.int32)

    def decoded(word: Pointer, offsets: list[Value]) -> list[tuple[Value, ...]]:
        """By step, then by register."""
        for at in range(0, tile, 16):
            (word + (SPAN // 4 * tile + at)).prefetch()
        return list(zip(*map(arithmetic.decode, ((word + at).load(lanes) for at in registers), offsets), strict=True))

    for item in code.shared_range((rows + BLOCK - 1) // BLOCK * tiles):
        own, top = item % tiles, item // tiles * BLOCK
        height = (rows - top).at_most(BLOCK)
        for row in code.range(height + together - 1):
            (totals + row * tile).store(code.constant(0, lanes=tile))

        for span in code.range(span_count):
            first, length, group = ((spans + (span * 3 + at)).load() for at in range(3))
            here, at_group = words + (own * (width // per_word) + first) * tile, (own * groups + group) * tile
            offsets = [(zeros + at_group + at).load(lanes).cast("zext", "i32") for at in registers]

            if staged:
                for word in code.range(length):
                    for step, vectors in enumerate(decoded(here + word * tile, offsets)):
                        for at, vector in zip(registers, vectors, strict=True):
                            (stage + (word * steps + step) * tile + at).store(vector)

            for bunch in code.range(height, together):
                indices = [(top + bunch + at).at_most(rows - 1) for at in range(together)]
                inputs = [x + (index * width + first * per_word) for index in indices]
                own_factors = [factors + (index * span_count + span) * 2 for index in indices]
                if together > 2:  # the rows are too far apart for the processor to guess
                    for pointer in inputs:
                        for at in range(0, SPAN, 64 // x.dtype.itemsize):
                            (pointer + width * together + at).prefetch()
                starts = [(each + 1).view(torch.int32).load() if rounded else code.constant(0) for each in own_factors]
                sums = [[Variable(start.repeat(lanes)) for _ in registers] for start in starts]

                for turn in code.range(length * steps if staged else length):
                    weights = (
                        [tuple((stage + turn * tile + at).load(lanes) for at in registers)]
                        if staged
                        else decoded(here + turn * tile, offsets)
                    )
                    for step, vectors in enumerate(weights):
                        column = (turn * len(weights) + step) * arithmetic.inputs
                        for pointer, own_sums in zip(inputs, sums, strict=True):
                            for variable, vector in zip(own_sums, vectors, strict=True):
                                variable.set(arithmetic.multiply(variable.get(), vector, pointer + column))

                own_scales = [_scales(scales + at_group + at, scale_dtype, lanes) for at in registers]
                for offset, (own_sums, factor) in enumerate(zip(sums, own_factors, strict=True)):
                    for at, variable, scale in zip(registers, own_sums, own_scales, strict=True):
                        term = (
                            variable.get().cast("sitofp", "float") * factor.load()
                            if rounded
                            else variable.get() * scale
                        )
                        total = totals + (bunch + offset) * tile + at
                        total.store(total.load(lanes) + term)

        for row in code.range(height):
            place = (top + row) * outputs + own * tile
            y = (totals + row * tile).load(tile)
            if rounded:  # its weights have one scale for all spans
                y = y * _scales(scales + own * tile, scale_dtype, tile)
            y = activated(y + (bias + own * tile).load(tile), activation, dtype)
            for count, applies in [(tile, own < tiles - 1), (last, own.equals(tiles - 1))]:
                with code.when(applies):
                    result = Variable(y.pick(range(count)))
                    with code.when(has_residual > 0):
                        result.set(result.get() + (residual + place).load(count))
                    (out + place).store(result.get())


@kernel
def round_rows(code: Code, dtype: torch.dtype, width: int) -> None:
    """To int8, with two factors for each span of each row: its scale, and the sum that undoes the codes' zero."""
    x, out, factors, rows = code.tensor(dtype), code.tensor(torch.int8), code.tensor(torch.float32), code.rows
    whole, rest = divmod(width, SPAN)

    def round_span(row: Value, span: Value, length: int) -> None:
        values = (x + (row * width + span * SPAN)).load(length)
        # As integers, magnitudes compare faster, and a NaN is the largest, so it reaches the result.
        magnitudes, like = values.cast("bitcast", "i32") & 0x7FFFFFFF, code.constant(0, "i32")
        peak = code.call(like, f"llvm.vector.reduce.umax.v{length}i32", magnitudes).cast("bitcast", "float")
        levels = (values * (code.constant(127) / peak.at_least(1e-30))).apply("roundeven")
        (out + (row * width + span * SPAN)).store(levels.cast("fptosi", "i32").cast("trunc", "i8"))
        own = factors + (row * (whole + bool(rest)) + span) * 2
        own.store(peak * (1 / 127))
        (own + 1).view(torch.int32).store((levels.sum() * -128).cast("fptosi", "i32"))

    for top in code.shared_range((rows + 15) // 16):
        for row in code.range((rows - top * 16).at_most(16)):
            for span in code.range(whole):
                round_span(top * 16 + row, span, SPAN)
            if rest:
                round_span(top * 16 + row, code.constant(whole, "i64"), rest)


def _scales(scales: Pointer, dtype: torch.dtype, lanes: int) -> Value:
    if dtype != torch.float16:
        return scales.load(lanes)
    bits = scales.load(lanes).cast("bitcast", "i32")  # the language has no float16, so these came as bfloat16
    return (bits >> 3 & 0x0FFFE000 | bits & -(2**31)).cast("bitcast", "float") * 2.0**112
