"""Two ways to multiply inputs by words of codes. A word is 32 bits of one output. Lanes are outputs."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from tilewise_kernels.llvm.compiler import has_avx2_registers
from tilewise_kernels.llvm.functions import multiply_pairs
from tilewise_kernels.llvm.language import Pointer, Value
from tilewise_kernels.quantized.matrix import Coding

# Where each of a word's inputs has its code. Neighbours lie 16 bits apart, so that one shift brings a pair into place.
SHIFTS = {4: (0, 16, 4, 20, 8, 24, 12, 28), 8: (0, 8, 16, 24)}


@dataclass(frozen=True)
class Floats:
    """One input at a time, in float32. Any processor can."""

    coding: Coding
    lanes: int  # of a register

    inputs = 1  # that one step multiplies

    def decode(self, words: Value, zeros: Value) -> list[Value]:
        """For each step, 32 bits a lane that `multiply` takes."""
        return [self._level(words >> shift, zeros).cast("bitcast", "i32") for shift in SHIFTS[self.coding.bits]]

    def multiply(self, sums: Value, weights: Value, x: Pointer) -> Value:
        return sums + weights.cast("bitcast", "float") * x.load()

    def _level(self, bits: Value, zeros: Value) -> Value:
        codes = bits & (2**self.coding.bits - 1)
        if self.coding.table:
            return _look_up(self.coding.table, codes)
        if self.coding.integer:
            return (codes - zeros).cast("sitofp", "float")
        normal = (((codes & 0x7F) << 20) + (120 << 23)).cast("bitcast", "float")
        magnitude = normal.at_most(normal * 2 - 2**-6)  # the second is smaller only for subnormal codes, and right
        return (magnitude.cast("bitcast", "i32") | (codes & 0x80) << 24).cast("bitcast", "float")


@dataclass(frozen=True)
class Pairs(Floats):
    """Two bfloat16 inputs at a time, with AVX-512. Integer and float8 levels are exact in bfloat16."""

    inputs = 2

    def decode(self, words: Value, zeros: Value) -> list[Value]:
        if self.coding.bits == 8:
            levels = super().decode(words, zeros)
            return [low >> 16 | high for low, high in zip(levels[::2], levels[1::2], strict=True)]
        code, table = words.code, self.coding.table
        bits = ((np.array(table * 2 or range(-16, 16), np.float32).view(np.int32) + 0x8000) >> 16).tolist()
        entries = code.vector(bits, "i16")
        offsets = (code.constant(16, "i32") - zeros) * 0x10001
        indices = [words >> shift if table else (words >> shift & 0xF000F) + offsets for shift in SHIFTS[4][::2]]
        look_up = partial(code.call, entries, "llvm.x86.avx512.permvar.hi.512", entries)
        return [look_up(index.cast("bitcast", "i16")).cast("bitcast", "i32") for index in indices]

    def multiply(self, sums: Value, weights: Value, x: Pointer) -> Value:
        return multiply_pairs(sums, weights, x.view(torch.int32).load().repeat(self.lanes))


def _look_up(table: tuple[float, ...], codes: Value) -> Value:
    code = codes.code
    entries = code.vector(table)
    if codes.lanes == 16:
        return code.call(entries, "llvm.x86.avx512.permvar.sf.512", entries, codes)
    if codes.lanes == 8 and has_avx2_registers():
        low, high = (
            code.call(half, "llvm.x86.avx2.permps", half, codes) for half in map(code.vector, (table[:8], table[8:]))
        )
        return high.where(codes > 7, low)
    found = Value(code, "float", codes.lanes, "poison")
    for lane in range(codes.lanes):
        index = code.emit("i32", 0, f"extractelement {codes}, i32 {lane}")
        level = code.emit("float", 0, f"extractelement {entries}, {index}")
        found = code.emit("float", codes.lanes, f"insertelement {found}, {level}, i32 {lane}")
    return found
