"""What the decoder is given in one step."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from torch import Tensor


class Rows(NamedTuple):
    """Image rows that stand in for token embeddings."""

    values: Tensor  # [rows, width]
    positions: Sequence[int]  # in the sequence


class Piece(NamedTuple):
    """One sequence's part of a step."""

    tokens: list[int]
    start: int  # the position of its first token
    table: list[int]  # the sequence's KV blocks
    last: bool  # it reaches the sequence's end, so its last logits are wanted
    rows: Sequence[Rows] = ()
    targets: Mapping[int, int] = MappingProxyType({})  # position -> the token whose log-probability is wanted there
    top: int = 0  # how many alternatives come with each target
    pending: Tensor | None = None  # [1]: a token to follow `tokens`, which has not left the device

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.pending is not None)
