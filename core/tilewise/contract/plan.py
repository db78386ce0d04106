"""The plan of an image, and what it is made from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from tilewise.contract.errors import InputError
from tilewise.contract.geometry import Grid, Size


class Options(BaseModel):
    """What a family takes in `mm_processor_kwargs`. Subclass it with one field each; None means the checkpoint's."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class LongestEdge(Options):
    """transformers' `size` option, for a family that scales an image by its longer side."""

    longest_edge: int = Field(ge=1, le=4096)


OptionsT = TypeVar("OptionsT", bound=Options)


@dataclass(frozen=True)
class Slot(Generic[OptionsT]):
    """Which image of its request this is, of how many, and the request's options."""

    index: int
    count: int
    options: OptionsT


@dataclass(frozen=True)
class ImagePlan:
    """The one source of an image's tiles, prompt tokens and feature rows.

    Subclass it to carry a family's geometry from `plan` to `tiles` and `arrange`. The plan's `repr` is part of the
    image's cache key, so it must show all that those two depend on.
    """

    tiles: tuple[Size, ...]  # none for embeddings
    tokens: tuple[int, ...]  # what replaces the placeholder
    row_token: int  # each of these among `tokens` takes one feature row, in order

    @property
    def rows(self) -> int:
        return self.tokens.count(self.row_token)

    def positions(self) -> NDArray[np.int64] | None:  # [tokens, axes]
        """Override it where tokens do not just count up. These count from 0, and text goes on after the greatest."""
        return None

    def patches(self, patch_size: int) -> list[int]:
        """How many patches each tile has."""
        return [tile.grid(patch_size).area for tile in self.tiles]


@dataclass(frozen=True, eq=False)
class ImageEmbeddings:
    """One image, already encoded. It is accepted wherever an image is."""

    values: Tensor  # [rows, width], or [tiles, rows of a tile, width]
    size: Size | None = None  # of the image, for families whose tokens spell out its grid
    grid: Grid | None = None  # of its patches, where a caller gives that in place of the size
    options: Mapping[str, Any] | None = None  # the `mm_processor_kwargs` that it was encoded with

    @property
    def rows(self) -> int:
        return self.values.shape[:-1].numel()

    def count_tiles(self, rows_per_tile: int) -> int:
        """For a family whose tiles all have as many rows. A part of a tile is refused."""
        if self.rows % rows_per_tile:
            raise InputError(f"the embeddings have {self.rows} rows, but a tile has {rows_per_tile}; give whole tiles")
        return self.rows // rows_per_tile
