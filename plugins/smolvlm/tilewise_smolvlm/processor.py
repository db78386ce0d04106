"""An image is scaled to a longest edge, stretched to whole tiles and cut. An overview of it comes last."""

import math
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image
from torch import Tensor
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)

from tilewise.contract import (
    Checkpoint,
    Grid,
    HFProcessor,
    ImageEmbeddings,
    ImagePlan,
    InputError,
    LongestEdge,
    MultiModalProcessor,
    Options,
    Size,
    Slot,
    require,
)
from tilewise.layers import as_tile, cut_tiles, resize, shape_only

IMAGE, AROUND, OVERVIEW = "<image>", "<fake_token_around_image>", "<global-img>"
ONE_TILE = Grid(1, 1)


class SmolVLMOptions(Options):
    do_image_splitting: bool | None = None
    size: LongestEdge | None = None


@dataclass(frozen=True)
class SmolVLMPlan(ImagePlan):
    scaled: Size
    grid: Grid


class SmolVLMProcessor(MultiModalProcessor[SmolVLMOptions, SmolVLMPlan]):
    placeholder = IMAGE
    options_type = SmolVLMOptions
    low_detail = SmolVLMOptions(do_image_splitting=False)

    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        super().__init__(checkpoint)
        self.patch_size = config.vision_config.patch_size
        self.side: int = self.hf.image_processor.max_image_size["longest_edge"]
        self.rows_per_tile: int = (self.side // self.patch_size // config.scale_factor) ** 2
        require("do_resize", self.hf.image_processor.do_resize, True)
        stated = checkpoint.json("processor_config.json").get("image_seq_len")
        require("image_seq_len", stated, self.rows_per_tile, None)
        self.row_token = self.hf.token_id(IMAGE)
        self._tokens: dict[Grid, tuple[int, ...]] = {}

    def hf_processor(self) -> HFProcessor:
        # SmolVLM's class has the same settings. transformers 5.17 finds neither by name without torchvision.
        checkpoint = self.checkpoint
        hf = HFProcessor(checkpoint.load_image_processor(Idefics3ImageProcessorPil), checkpoint.load_tokenizer())
        # transformers' combined processor adds these when it loads, so a saved tokenizer may lack them.
        hf.tokenizer.add_tokens([AROUND, IMAGE, "<end_of_utterance>"], special_tokens=True)
        return hf

    def plan(self, size: Size, slot: Slot[SmolVLMOptions]) -> SmolVLMPlan:
        scaled = self._scaled(size, slot.options)
        split = slot.options.do_image_splitting
        split = self.hf.image_processor.do_image_splitting if split is None else split
        grid = self._grid(scaled) if split else ONE_TILE
        tiles = (Size(self.side, self.side),) * (grid.area + (grid != ONE_TILE))
        return SmolVLMPlan(tiles, self._tokens_of(grid), self.row_token, scaled, grid)

    def tiles(self, image: Image, plan: SmolVLMPlan) -> list[Tensor]:
        resample, tile = self.hf.image_processor.resample, plan.tiles[0]
        canvas = resize(resize(image, plan.scaled, resample), plan.grid.size(self.side), resample)
        crops = [] if plan.grid == ONE_TILE else cut_tiles(canvas, tile)
        return [*crops, as_tile(resize(canvas, tile, resample))]

    def plan_embeddings(self, item: ImageEmbeddings, slot: Slot[SmolVLMOptions]) -> ImagePlan:
        if item.rows == self.rows_per_tile:
            return ImagePlan((), self._tokens_of(ONE_TILE), self.row_token)
        if item.size is None:
            raise InputError(
                f"embeddings of {item.rows} rows are not one tile's {self.rows_per_tile}, so their grid is unknown; "
                "give the image's size in image_sizes"
            )
        return ImagePlan((), self._tokens_of(self._grid(self._scaled(item.size, slot.options))), self.row_token)

    def dummy_sizes(self, options: SmolVLMOptions) -> list[Size]:
        edge = self._longest_edge(options)
        return [Size(edge, edge)]

    def _longest_edge(self, options: SmolVLMOptions) -> int:
        return (options.size or self.hf.image_processor.size).longest_edge

    def _scaled(self, size: Size, options: SmolVLMOptions) -> Size:
        height, width = get_resize_output_image_size(shape_only(size), self._longest_edge(options))
        return Size(width, height)

    def _grid(self, scaled: Size) -> Grid:
        # The long side is rounded up to whole tiles, and the short one follows it before it is rounded up too.
        aspect = scaled.width / scaled.height
        if scaled.width >= scaled.height:
            columns = math.ceil(scaled.width / self.side)
            return Grid(max(1, math.ceil(int(columns * self.side / aspect) / self.side)), columns)
        rows = math.ceil(scaled.height / self.side)
        return Grid(rows, max(1, math.ceil(int(rows * self.side * aspect) / self.side)))

    def _tokens_of(self, grid: Grid) -> tuple[int, ...]:
        if grid not in self._tokens:
            tile = IMAGE * self.rows_per_tile
            text = f"{AROUND}{OVERVIEW}{tile}{AROUND}"
            if grid != ONE_TILE:
                lines = (
                    "".join(f"{AROUND}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(grid.columns))
                    for row in range(grid.rows)
                )
                text = "\n".join([*lines, "", text])
            self._tokens[grid] = self.hf.encode(text)
        return self._tokens[grid]
