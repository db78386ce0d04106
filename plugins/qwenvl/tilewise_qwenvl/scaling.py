"""An image keeps its shape. It is scaled to whole cells, each of which becomes a token, within a range of pixels."""

import math
from dataclasses import dataclass

from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tilewise.contract import Grid, Size

_THINNEST = 200  # the reference refuses a greater ratio of sides


def squeezed(size: Size) -> Size:
    """The long side gives way, since widening the short one would spend thousands of tokens on a line of pixels."""
    return Size(*(min(side, _THINNEST * min(size)) for side in size))


@dataclass(frozen=True)
class Scaling:
    cell: int  # pixels a side
    min_pixels: int
    max_pixels: int

    def grid(self, size: Size) -> Grid:
        width, height = squeezed(size)
        height, width = smart_resize(height, width, self.cell, self.min_pixels, self.max_pixels)
        return Size(width, height).grid(self.cell)

    def costliest(self) -> Size:
        """Rounding can take a thin image well past `max_pixels`, so the candidates are tried."""
        return max([*self._full(), *self._thin()], key=lambda size: self.grid(size).area)

    def _full(self) -> list[Size]:
        """For each number of rows, as many columns as fit. The squarest come first."""
        cells, slack = self.max_pixels // self.cell**2, self.cell // 2 - 1  # the slack is rounded away
        rows = range(math.isqrt(cells), 0, -1)
        return [Size(cells // count * self.cell, count * self.cell + slack) for count in rows]

    def _thin(self) -> list[Size]:
        """At each small height: the thinnest image, and the longest that are enlarged to just over whole rows."""
        least, most = (pixels / self.cell**2 for pixels in (self.min_pixels, self.max_pixels))
        fewest = math.ceil(math.sqrt(least / _THINNEST))
        ratios = [least / rows**2 for rows in (fewest, fewest + 1)]
        heights = range(1, int((math.sqrt(max(least, most) / _THINNEST) + 3) * self.cell))
        return [
            Size(max(1, width), height)
            for height in heights
            for width in (
                _THINNEST * height,
                *(math.ceil(ratio * height) - less for ratio in ratios for less in (0, 1)),
            )
        ]
