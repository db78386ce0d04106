"""An image becomes an overview and, if it is large, a grid of slices. Each keeps its shape, at about one area."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from tilewise.contract import Grid, Size

SliceLimit = Annotated[int, Field(ge=1, le=36)]
NO_SLICES = Grid(0, 0)
_LONGEST_IMAGE = 1_000_000  # pixels; the core takes no longer side


class Slicer(BaseModel):
    """The equivalent of the authors' image processor, with the settings of `preprocessor_config.json`.

    transformers has this geometry only for version 4.6, which rounds to other multiples and breaks ties otherwise.
    """

    model_config = ConfigDict(frozen=True)

    max_slice_nums: SliceLimit
    scale_resolution: PositiveInt = 448
    patch_size: PositiveInt
    image_feature_size: PositiveInt
    use_image_id: bool
    slice_mode: Literal[True] = True  # without it, the authors encode an image at its own size, however large

    im_start: str = "<image>"
    im_end: str = "</image>"
    slice_start: str = "<slice>"
    slice_end: str = "</slice>"
    im_id_start: str = "<image_id>"
    im_id_end: str = "</image_id>"
    unk: str = "<unk>"

    image_mean: tuple[float, float, float] = Field((0.5, 0.5, 0.5), alias="norm_mean")
    image_std: tuple[float, float, float] = Field((0.5, 0.5, 0.5), alias="norm_std")
    do_normalize: Literal[True] = True
    do_rescale: Literal[True] = True
    rescale_factor: float = 1 / 255

    def to_dict(self) -> dict[str, Any]:
        """As transformers' image processors have it."""
        return self.model_dump()

    def grid(self, size: Size, limit: int) -> Grid:
        """About one slice for each square of `scale_resolution`, in the shape nearest to the image's."""
        ideal = min(math.ceil(size.area / self.scale_resolution**2), limit)
        if ideal == 1:
            return NO_SLICES
        counts = range(max(ideal - 1, 2), min(ideal + 1, limit) + 1)
        grids = (Grid(n // columns, columns) for n in counts for columns in range(1, n + 1) if n % columns == 0)
        shape = math.log(size.width / size.height)
        return min(grids, key=lambda grid: abs(shape - math.log(grid.columns / grid.rows)))

    def tiles(self, size: Size, grid: Grid) -> tuple[Size, ...]:
        """The overview, then the slices.

        Once a tile is one patch thick, the authors let it grow without bound as the image thins. Ours stop: the
        overview beyond 102,400:1, and a slice at half as many patches again as a square, which no thicker tile has.
        """
        side = self.scale_resolution // self.patch_size
        overview = self._fitted(size, longest=320 * side)
        if grid == NO_SLICES:
            return (overview,)
        piece = Size(_nearest(size.width, grid.columns), _nearest(size.height, grid.rows))
        return (overview, *[self._fitted(piece, longest=3 * side**2 // 2)] * grid.area)

    def costliest(self, limit: int) -> Size:
        """An image with the area for all its slices, and so thin that every tile is as long as it can be."""
        return Size(math.ceil(limit * self.scale_resolution**2 / _LONGEST_IMAGE), _LONGEST_IMAGE)

    def _fitted(self, size: Size, longest: int) -> Size:
        aspect = size.width / size.height
        height = int(self.scale_resolution / math.sqrt(aspect))
        rows, columns = (min(_nearest(side, self.patch_size), longest) for side in (height, int(height * aspect)))
        return Grid(rows, columns).size(self.patch_size)


def _nearest(length: int, unit: int) -> int:
    return max(round(length / unit), 1)
