"""LLaVA-NeXT and OneVision: an overview, then the tiles of a canvas on which the image keeps its shape."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from PIL import Image
from torch import Tensor
from transformers.image_processing_utils import get_patch_output_size, select_best_resolution
from transformers.image_utils import ChannelDimension
from transformers.models.llava_next.modeling_llava_next import unpad_image

from tilewise.contract import Checkpoint, CheckpointError, Grid, ImagePlan, Options, Size, Slot, require
from tilewise.layers import as_tile, cut_tiles, resize, shape_only
from tilewise_llava.processor import LlavaProcessor


@dataclass(frozen=True)
class Canvas:
    tiles: Grid
    unpadded: Grid  # the patches in its middle that the image covers
    pooled: Grid  # what the decoder sees of those

    @property
    def rows(self) -> int:
        return self.pooled.rows * (self.pooled.columns + 1)  # a newline ends each line of patches


@dataclass(frozen=True)
class AnyResPlan(ImagePlan):
    canvas: Canvas | None  # none where the image is one padded tile and a newline


class NextProcessor(LlavaProcessor[Options, AnyResPlan]):
    options_type = Options
    image_processors: tuple[str, ...] = ("LlavaNextImageProcessor", "LlavaOnevisionImageProcessor")

    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        super().__init__(checkpoint, config)
        self.patches = self.tile.grid(self.patch_size)
        self.pinpoints = [list(pinpoint) for pinpoint in self.hf.image_processor.image_grid_pinpoints]
        require("the image processor's image_grid_pinpoints", self.pinpoints, config.image_grid_pinpoints)
        if any(length % self.side for pinpoint in self.pinpoints for length in pinpoint):
            raise CheckpointError(f"image_grid_pinpoints is {self.pinpoints}, but must be multiples of {self.side}")

    def plan(self, size: Size, slot: Slot[Options]) -> AnyResPlan:
        canvas = self._canvas(size)
        tokens = (self.row_token,) * (self.patches.area + canvas.rows)
        return AnyResPlan((self.tile,) * (1 + canvas.tiles.area), tokens, self.row_token, canvas)

    def tiles(self, image: Image.Image, plan: AnyResPlan) -> list[Tensor]:
        if plan.canvas is None:
            return [self.padded_tile(image)]
        canvas = Image.new("RGB", plan.canvas.tiles.size(self.side))
        shape = shape_only(Size(*image.size))
        height, width = get_patch_output_size(shape, (canvas.height, canvas.width), ChannelDimension.FIRST)
        corner = (canvas.width - width) // 2, (canvas.height - height) // 2
        canvas.paste(Image.fromarray(resize(image, (width, height), self.resample)), corner)
        return [as_tile(resize(image, self.tile, self.resample)), *cut_tiles(canvas, self.tile)]

    def dummy_sizes(self, options: Options) -> list[Size]:
        return sorted(self._costliest)

    @cached_property
    def _costliest(self) -> set[Size]:
        """The most rows need not come from the most tiles: OneVision's come just before it starts to pool."""
        sizes: list[Size] = []
        for height, width in self.pinpoints:
            sizes += [Size(narrower, height) for narrower in range(width, 0, -self.patch_size)]
            sizes += [Size(width, shorter) for shorter in range(height, 0, -self.patch_size)]
        canvases = {size: self._canvas(size) for size in dict.fromkeys(sizes)}
        most_rows = max(canvases, key=lambda size: canvases[size].rows)
        most_tiles = max(canvases, key=lambda size: (canvases[size].tiles.area, canvases[size].rows))
        return {most_rows, most_tiles}

    def _canvas(self, size: Size) -> Canvas:
        height, width = select_best_resolution((size.height, size.width), self.pinpoints)
        tiles = Size(width, height).grid(self.side)
        padded = Size(width=tiles.columns * self.patches.columns, height=tiles.rows * self.patches.rows)  # in patches
        unpadded = Grid(*unpad_image(shape_only(padded), (size.height, size.width)).shape[1:])
        return Canvas(tiles, unpadded, self._pooled(unpadded))

    def _pooled(self, patches: Grid) -> Grid:
        return patches


class OneVisionProcessor(NextProcessor):
    """Pools a large canvas, and gives none to an image that shares its prompt with others."""

    image_processors = ("LlavaOnevisionImageProcessor",)

    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        super().__init__(checkpoint, config)
        limit = re.fullmatch(r"anyres_max_([1-9]\d*)", config.vision_aspect_ratio)
        if limit is None:
            raise CheckpointError(f"vision_aspect_ratio is {config.vision_aspect_ratio!r}, but must be anyres_max_N")
        self.pooled_area = int(limit[1]) * self.patches.area

    def plan(self, size: Size, slot: Slot[Options]) -> AnyResPlan:
        if slot.count == 1:
            return super().plan(size, slot)
        return AnyResPlan((self.tile,), (self.row_token,) * (self.patches.area + 1), self.row_token, None)

    def _pooled(self, patches: Grid) -> Grid:
        ratio = math.sqrt(patches.area / self.pooled_area)
        return Grid(int(patches.rows // ratio), int(patches.columns // ratio)) if ratio > 1.1 else patches
