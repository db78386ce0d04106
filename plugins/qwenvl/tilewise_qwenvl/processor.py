"""The whole image is one tile. Its tokens have positions in time, rows and columns."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from pydantic import Field
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tilewise.contract import (
    Checkpoint,
    CheckpointError,
    Grid,
    HFProcessor,
    ImageEmbeddings,
    ImagePlan,
    InputError,
    MultiModalProcessor,
    Options,
    Size,
    Slot,
    require,
)
from tilewise.layers import as_tile, resize
from tilewise_qwenvl.config import QwenVLConfig
from tilewise_qwenvl.scaling import Scaling, squeezed

MARKERS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")

Pixels = Annotated[int, Field(ge=1, le=2**26)]  # four times the most that a published checkpoint allows


class PixelRange(Options):
    """transformers' names, although both are areas."""

    shortest_edge: Pixels | None = None
    longest_edge: Pixels | None = None


class QwenVLOptions(Options):
    min_pixels: Pixels | None = None
    max_pixels: Pixels | None = None
    size: PixelRange | None = None


@dataclass(frozen=True)
class QwenVLPlan(ImagePlan):
    grid: Grid  # of its rows

    def positions(self) -> NDArray[np.int64]:
        """The markers count as text. Between them, time stands still."""
        cells = np.indices((1, *self.grid), dtype=np.int64).reshape(3, -1).T
        return np.vstack([[0] * 3, 1 + cells, [1 + max(self.grid)] * 3])


class QwenVLProcessor(MultiModalProcessor[QwenVLOptions, QwenVLPlan]):
    placeholder = "".join(MARKERS)
    options_type = QwenVLOptions
    low_detail = QwenVLOptions(min_pixels=56**2, max_pixels=512**2)

    def __init__(self, checkpoint: Checkpoint, config: QwenVLConfig) -> None:
        super().__init__(checkpoint)
        self.patch_size, self.merge = config.tower.patch_size, config.merge
        self.cell = self.patch_size * self.merge
        self.start, self.row_token, self.end = map(self.hf.token_id, MARKERS)
        for name, needed in {"do_resize": True, "patch_size": self.patch_size, "merge_size": self.merge}.items():
            require(f"the image processor's {name}", getattr(self.hf.image_processor, name), needed)
        size = self.hf.image_processor.size
        if not size.shortest_edge or not size.longest_edge:
            raise CheckpointError("the image processor has no range of sizes; give it min_pixels and max_pixels")

    def hf_processor(self) -> HFProcessor:
        checkpoint = self.checkpoint
        if not checkpoint.image_settings():
            raise CheckpointError(f"{checkpoint.name} has no preprocessor_config.json; copy the base model's")
        # Some releases of Qwen2.5-VL name a class that transformers has since dropped.
        return HFProcessor(checkpoint.load_image_processor(Qwen2VLImageProcessorPil), checkpoint.load_tokenizer())

    def plan(self, size: Size, slot: Slot[QwenVLOptions]) -> QwenVLPlan:
        grid = self._scaling(slot.options).grid(size)
        return QwenVLPlan((grid.size(self.cell),), self._tokens(grid), self.row_token, grid)

    def tiles(self, image: Image, plan: QwenVLPlan) -> list[Tensor]:
        resample = self.hf.image_processor.resample
        if (size := squeezed(Size(*image.size))) != image.size:  # first, or the short side is widened at full length
            image = image.resize(size, resample)
        return [as_tile(resize(image, plan.tiles[0], resample))]

    def plan_embeddings(self, item: ImageEmbeddings, slot: Slot[QwenVLOptions]) -> ImagePlan:
        if item.grid is None:
            if item.size is None:
                raise InputError("the positions of embeddings depend on their grid; give image_grid_thw or image_sizes")
            return super().plan_embeddings(item, slot)
        grid = Grid(*(side // self.merge for side in item.grid))
        if any(side < 1 or side % self.merge for side in item.grid) or grid.area != item.rows:
            raise InputError(
                f"embeddings of {item.rows} rows need a grid of {item.rows * self.merge**2} patches whose sides "
                f"are multiples of {self.merge}, but image_grid_thw is {(1, *item.grid)}"
            )
        return QwenVLPlan((), self._tokens(grid), self.row_token, grid)

    def dummy_sizes(self, options: QwenVLOptions) -> list[Size]:
        return [self._scaling(options).costliest()]

    def _scaling(self, options: QwenVLOptions) -> Scaling:
        asked, own = options.size or PixelRange(), self.hf.image_processor.size
        return Scaling(
            self.cell,
            options.min_pixels or asked.shortest_edge or own.shortest_edge,
            options.max_pixels or asked.longest_edge or own.longest_edge,
        )

    def _tokens(self, grid: Grid) -> tuple[int, ...]:
        return (self.start, *[self.row_token] * grid.area, self.end)
