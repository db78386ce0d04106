"""What the decoder is given in one step."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tilewise.intake.lora import Adapter


class Rows(NamedTuple):
    """Image rows that stand in for token embeddings."""

    values: Tensor  # [rows, width]
    places: Sequence[int]  # in the sequence


class Piece(NamedTuple):
    """One sequence's part of a step."""

    tokens: list[int]
    start: int  # the place in the sequence of its first token
    table: list[int]  # the sequence's KV blocks
    logits: int  # how many of its last tokens' logits are wanted
    adapter: Adapter | None
    shift: int  # a token's RoPE position less its place in the sequence
    positions: NDArray[np.int64] | None = None  # [tokens, axes]: those of its first tokens, where they differ
    rows: Sequence[Rows] = ()
    targets: Mapping[int, int] = MappingProxyType({})  # place -> the token whose log-probability is wanted there
    top: int = 0  # how many alternatives come with each target
    pending: Tensor | None = None  # [1]: a token to follow `tokens`, which has not left the device

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.pending is not None)
