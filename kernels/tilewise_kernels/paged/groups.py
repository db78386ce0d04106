"""A step's work as integers: spans of new tokens, and groups of spans that are padded to one shape."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


class Span(NamedTuple):
    """Consecutive new tokens of one sequence."""

    row: int  # of the first token, in the batch
    length: int
    context: int  # the tokens that the last one sees, itself included
    table: Sequence[int]

    def split(self, length: int) -> Iterator["Span"]:
        """Pieces of at most `length` tokens."""
        for first in range(0, self.length, length):
            stop = min(first + length, self.length)
            yield Span(self.row + first, stop - first, self.context - self.length + stop, self.table)


class Group:
    """Spans as arrays, in the order of their rows."""

    def __init__(self, spans: Iterable[Span], block_size: int) -> None:
        rows, lengths, contexts, tables = zip(*sorted(spans), strict=True)
        self.block_size = block_size
        self.first_rows: Indices = np.array(rows)
        self.lengths: Indices = np.array(lengths)
        self.contexts: Indices = np.array(contexts)
        self.length: int = max(lengths)
        self.context: int = max(contexts)
        width = -(-self.context // block_size)
        padded = chain.from_iterable(islice(chain(table, repeat(0)), width) for table in tables)
        self.tables: Indices = np.fromiter(padded, np.int64).reshape(len(rows), width)

    def __len__(self) -> int:
        return len(self.first_rows)

    def tokens(self) -> tuple[Indices, Indices]:
        """The span of each new token, and its index in that span."""
        span, index = np.nonzero(np.arange(self.length) < self.lengths[:, None])
        return span, index

    def rows(self) -> Indices:
        span, index = self.tokens()
        return self.first_rows[span] + index

    def slots(self, width: int) -> tuple[Indices, Indices]:
        """The blocks and offsets of each context, [spans, width].

        Padding repeats the context's last slot. Any other might hold a NaN, which a weight of zero would not cancel.
        """
        positions = np.minimum(np.arange(width), self.contexts[:, None] - 1)
        blocks = positions // self.block_size
        return np.take_along_axis(self.tables, blocks, 1), positions - blocks * self.block_size


def group_spans(spans: Iterable[Span], cost: Callable[[int, int], int], limit: int, slack: int) -> list[list[Span]]:
    """Group spans of similar shape. `cost` gives the bytes that a span of some length and context needs.

    A group of several spans needs at most `limit` bytes, and padding adds at most an eighth to it, plus `slack`.
    """
    groups: list[list[Span]] = []
    length = context = useful = 0
    for span in sorted(spans, key=lambda span: (span.length.bit_length(), span.context), reverse=True):
        own = cost(span.length, span.context)
        length, context, useful = max(length, span.length), max(context, span.context), useful + own
        if groups and (len(groups[-1]) + 1) * cost(length, context) <= min(limit, useful * 9 // 8 + slack):
            groups[-1].append(span)
        else:
            groups.append([span])
            length, context, useful = span.length, span.context, own
    return groups
