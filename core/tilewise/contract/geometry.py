"""Sizes in pixels and in cells. Both are named tuples, because swapped axes are the commonest fault in this field."""

from typing import NamedTuple


class Size(NamedTuple):
    """Pixels, in Pillow's order."""

    width: int
    height: int

    @property
    def area(self) -> int:
        return self.width * self.height

    def grid(self, cell: int) -> "Grid":
        """The whole squares of `cell` pixels a side that fit."""
        return Grid(rows=self.height // cell, columns=self.width // cell)


class Grid(NamedTuple):
    """Tiles or patches, in a tensor's order."""

    rows: int
    columns: int

    @property
    def area(self) -> int:
        return self.rows * self.columns

    def size(self, cell: int) -> Size:
        """The pixels covered when each cell is `cell` pixels a side."""
        return Size(width=self.columns * cell, height=self.rows * cell)
