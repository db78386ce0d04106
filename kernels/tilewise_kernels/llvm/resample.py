"""The two passes of a resize, over rows of RGB bytes. Weights are in fixed point, so sums are exact in any order."""

import numpy as np
import torch
from numpy.typing import NDArray

from tilewise_kernels.llvm.compiler import kernel
from tilewise_kernels.llvm.functions import transpose
from tilewise_kernels.llvm.language import Code, Pointer, Value, Variable

BITS = 22  # of a weight's fraction
LEAST_SIDE = 22  # pixels, so that a row holds a whole step of either pass


def resample(pixels: NDArray[np.uint8], axis: int, taps: NDArray[np.int32]) -> NDArray[np.uint8]:
    """`taps` has a row for each output along `axis`: its first input, how many it takes, and their weights.

    It runs on the calling thread alone, beside the model's threads.
    """
    pixels, (height, width, _) = np.ascontiguousarray(pixels), pixels.shape
    out = np.empty((height, len(taps), 3) if axis else (len(taps), width, 3), np.uint8)
    (across if axis else down)()(
        1, len(out), pixels.ctypes.data, out.ctypes.data, taps.ctypes.data, taps.shape[1], width, len(taps)
    )
    return out


def _weighed(line: Pointer, stride: Value | int, taps: Pointer, length: int) -> Value:
    code = line.address.code
    first, count = ((taps + at).load().cast("zext", "i64") for at in range(2))
    total = Variable(code.constant(1 << (BITS - 1), "i32", length))
    for tap in code.range(count):
        levels = (line + (first + tap) * stride).load(length).cast("zext", "i32")
        total.set(total.get() + levels * (taps + (tap + 2)).load())
    return (total.get().at_least(0) >> BITS).at_most(255).cast("trunc", "i8")


@kernel
def down(code: Code) -> None:
    pixels, out, taps = code.tensor(torch.uint8), code.tensor(torch.uint8), code.tensor(torch.int32)
    span, length, step = code.integer(), code.integer() * 3, 4 * code.target.lanes
    for row in code.range(code.rows):
        for at in (at.at_most(length - step) for at in code.range(length, step)):  # the last step overlaps
            (out + (row * length + at)).store(_weighed(pixels + at, length, taps + row * span, step))


@kernel
def across(code: Code) -> None:
    """Turns a band of rows on its side, with four bytes to a pixel, so that a register holds one column of it."""
    pixels, out, taps = code.tensor(torch.uint8), code.tensor(torch.uint8), code.tensor(torch.int32)
    span, width, outputs, side = code.integer(), code.integer(), code.integer(), code.target.lanes
    upright, turned = (code.buffer(side * side) for _ in range(2))
    widened = [3 * pixel + min(byte, 2) for pixel in range(side) for byte in range(4)]
    narrowed = [4 * pixel + byte for pixel in range(side) for byte in range(3)]

    with code.heap((width + side) * side) as band:
        for top in code.range(code.rows, side):
            for left in (at.at_most(width - side) for at in code.range(width, side)):
                for row in code.range(side):
                    source = pixels + ((top + row).at_most(code.rows - 1) * width + left) * 3
                    (upright + row * side).view(torch.uint8).store(source.load(3 * side).pick(widened))
                transpose(upright, band + left * side, side, side)
            for left in (at.at_most(outputs - side) for at in code.range(outputs, side)):
                for column in code.range(side):
                    result = _weighed(band.view(torch.uint8), 4 * side, taps + (left + column) * span, 4 * side)
                    (turned + column * side).view(torch.uint8).store(result)
                transpose(turned, upright, side, side)
                for row in code.range((code.rows - top).at_most(side)):
                    result = (upright + row * side).view(torch.uint8).load(4 * side).pick(narrowed)
                    (out + ((top + row) * outputs + left) * 3).store(result)
