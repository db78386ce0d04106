"""Batches without stacking or padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from tilewise.contract.geometry import Grid


@dataclass(frozen=True, eq=False)
class Jagged:
    """Items of different lengths, laid end to end. The offsets are on the host, so reading them never waits."""

    values: Tensor  # [total length, ...]
    offsets: tuple[int, ...]  # item i is values[offsets[i] : offsets[i + 1]]

    def __post_init__(self) -> None:
        if self.offsets[0] != 0 or self.offsets[-1] != len(self.values):
            raise ValueError(f"offsets {self.offsets} do not span {len(self.values)} values")

    @staticmethod
    def of(items: Sequence[Tensor]) -> "Jagged":
        return Jagged.from_lengths(torch.cat(list(items)), [len(item) for item in items])

    @staticmethod
    def from_lengths(values: Tensor, lengths: Sequence[int]) -> "Jagged":
        return Jagged(values, (0, *accumulate(lengths)))

    @staticmethod
    def from_nested(nested: Tensor) -> "Jagged":
        """Shares the values of a tensor in `torch.jagged` layout."""
        return Jagged(nested.values(), tuple(nested.offsets().tolist()))  # type: ignore[attr-defined]

    def to_nested(self) -> Tensor:
        """A tensor in `torch.jagged` layout that shares these values."""
        return torch.nested.nested_tensor_from_jagged(
            self.values, torch.tensor(self.offsets, device=self.values.device)
        )

    def with_values(self, values: Tensor) -> "Jagged":
        return Jagged(values, self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Tensor]:
        return (self.values[start:end] for start, end in pairwise(self.offsets))


@dataclass(frozen=True, eq=False)
class Tiles(Jagged):
    """Tiles as normalised patches, row by row. A patch is flattened as (channel, y, x), like a convolution's weight."""

    grids: tuple[Grid, ...]  # each tile's patches
