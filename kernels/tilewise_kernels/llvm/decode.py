"""Attention for one token at a time, which reads the KV cache where it lies."""

import math

import torch
from torch import Tensor

from tilewise_kernels.llvm.compiler import kernel
from tilewise_kernels.llvm.functions import as_units, exp2, multiply_units, per_unit
from tilewise_kernels.llvm.language import Code, Pointer, Value, Variable


def attend(q: Tensor, keys: Tensor, values: Tensor, out: Tensor, tokens: Tensor, tables: Tensor, threads: int) -> None:
    """`tokens` are `listed`: each one's row, its context, and where its blocks begin in `tables`.

    `q` and `out` are [rows, heads, head_dim], and contiguous. `keys` and `values` are a layer of `KVCache`.
    """
    _decode(q.dtype, q.shape[1], *keys.shape[1:])(
        threads,
        q.shape[0],
        *(q.data_ptr(), keys.data_ptr(), values.data_ptr(), out.data_ptr()),
        *(tokens.data_ptr(), tables.data_ptr()),
    )


@kernel
def _decode(code: Code, dtype: torch.dtype, heads: int, block_size: int, kv_heads: int, head_dim: int) -> None:
    q, keys, values, out = (code.tensor(dtype) for _ in range(4))
    tokens, tables = code.tensor(torch.int64), code.tensor(torch.int64)
    count = tokens.load()
    # Heads of a group go together, and read each key once. AVX-512 holds their sums; AVX2 gains though they spill.
    group, room = heads // kv_heads, 256
    together = max(size for size in range(1, group + 1) if group % size == 0 and (size == 1 or size * head_dim <= room))
    queries = [_Head(code, dtype, block_size, head_dim) for _ in range(together)]

    # Tokens vary fastest, so that those with a common prefix find its keys in the processor's cache.
    for item in code.shared_range(count * (heads // together)):
        head = item // count * together
        row, context, first_block = ((tokens + 1 + (item % count * 3 + at)).load() for at in range(3))
        places = [(row * heads + head + at) * head_dim for at in range(together)]
        for own, place in zip(queries, places, strict=True):
            own.begin(q + place)

        def block_at(position: Value) -> Value:
            block = (tables + (first_block + position.at_most(context - 1) // block_size)).load()
            return (block * kv_heads + head // group) * (block_size * head_dim)

        for first in code.range(context, block_size):
            here, following = block_at(first), block_at(first + block_size)
            length = (context - first).at_most(block_size)
            for at in code.range(length):
                key = _registers(keys + (here + at * head_dim), head_dim)
                _prefetch(keys + (following + at * head_dim), head_dim)
                for own in queries:
                    own.score(at, key)
            for own in queries:
                own.soften(length)
            for at in code.range(length):
                value = (values + (here + at * head_dim)).load(head_dim)
                _prefetch(values + (following + at * head_dim), head_dim)
                for own in queries:
                    own.weigh(at, value)
        for own, place in zip(queries, places, strict=True):
            (out + place).store(own.result())


class _Head:
    """Writes the code for one query, a block of keys at a time."""

    def __init__(self, code: Code, dtype: torch.dtype, block_size: int, head_dim: int) -> None:
        self.code, self.dtype, self.head_dim, self.lanes = code, dtype, head_dim, code.target.lanes
        self.keys = -(-block_size // self.lanes) * self.lanes
        self.terms, self.weights = code.buffer(self.keys * self.lanes), code.buffer(self.keys)
        self.scale = head_dim**-0.5 * math.log2(math.e)

    def begin(self, query: Pointer) -> None:
        self.query, self.peak = _registers(query, self.head_dim), Variable(self.code.constant(-3e38))
        self.total, self.sum = (Variable(self.code.constant(0, lanes=n)) for n in (self.lanes, self.head_dim))

    def score(self, at: Value, key: list[Value]) -> None:
        """Leaves a register of terms. Adding up those of many keys at once takes fewer steps."""
        terms = self.code.constant(0, lanes=self.lanes)
        for left, right in zip(self.query, key, strict=True):
            terms = multiply_units(terms, left, right, self.dtype)
        (self.terms + at * self.lanes).store(terms)

    def soften(self, length: Value) -> None:
        code, lanes = self.code, self.lanes
        for first in range(0, self.keys, lanes):
            scores = _sums([(self.terms + (first + key) * lanes).load(lanes) for key in range(lanes)])
            present = code.vector(range(first, first + lanes), "i32") < length.cast("trunc", "i32")
            (self.weights + first).store(scores.where(present, -math.inf))
        scores = self.weights.load(self.keys)
        with code.when((scores > self.peak.get()).any()):
            peak = scores.max()
            decay = exp2((self.peak.get() - peak) * self.scale, torch.float32)
            self.peak.set(peak)
            for earlier in (self.total, self.sum):
                earlier.set(earlier.get() * decay)
        for place in (self.weights + first for first in range(0, self.keys, lanes)):
            weights = exp2((place.load(lanes) - self.peak.get()) * self.scale, self.dtype)
            place.store(weights)
            self.total.set(self.total.get() + weights)

    def weigh(self, at: Value, value: Value) -> None:
        self.sum.set(self.sum.get() + value * (self.weights + at).load())

    def result(self) -> Value:
        return self.sum.get() / self.total.get().sum()


def _registers(row: Pointer, length: int) -> list[Value]:
    """Its units, with zeros after the last."""
    code = row.address.code
    lanes, units = code.target.lanes, length // per_unit(code, row.dtype)
    loaded, zeros = as_units(row).load(units), code.constant(0, lanes=units)
    return [loaded.pick([min(at + lane, units) for lane in range(lanes)], zeros) for at in range(0, units, lanes)]


def _sums(registers: list[Value]) -> Value:
    """The sum of each, in one. There are as many as they have lanes."""
    lanes = len(registers)
    while len(registers) > 1:
        pairs = zip(registers[::2], registers[1::2], strict=True)
        registers = [a.pick(range(0, 2 * lanes, 2), b) + a.pick(range(1, 2 * lanes, 2), b) for a, b in pairs]
    return registers[0]


def _prefetch(row: Pointer, length: int) -> None:
    """Blocks lie anywhere, so the processor cannot guess the next."""
    for at in range(0, length, 64 // row.dtype.itemsize):
        (row + at).prefetch()
