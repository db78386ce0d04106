"""An image is stretched to the grid of tiles that is nearest to its shape, and cut. A thumbnail comes last."""

from dataclasses import dataclass

from PIL.Image import Image
from pydantic import Field
from torch import Tensor
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

from tilewise.contract import (
    Checkpoint,
    Grid,
    HFProcessor,
    ImageEmbeddings,
    ImagePlan,
    InputError,
    MultiModalProcessor,
    Options,
    Size,
    Slot,
)
from tilewise.layers import as_tile, cut_tiles, pad_to_square, resize, sentencepiece_tokenizer
from tilewise_internvl.config import Config

START, ROW, END = "<img>", "<IMG_CONTEXT>", "</img>"
_GROUNDING = ("<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>")
_MOST_TILES = 128  # they would fill a context of 32768 tokens


class InternVLOptions(Options):
    """The authors call a tile a patch."""

    min_dynamic_patch: int | None = Field(None, ge=1, le=_MOST_TILES)
    max_dynamic_patch: int | None = Field(None, ge=1, le=_MOST_TILES)
    dynamic_image_size: bool | None = None


@dataclass(frozen=True)
class InternVLPlan(ImagePlan):
    grid: Grid
    padded: bool  # to a square, in place of being stretched


class InternVLProcessor(MultiModalProcessor[InternVLOptions, InternVLPlan]):
    options_type = InternVLOptions
    low_detail = InternVLOptions(dynamic_image_size=False)

    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        self.config = config
        super().__init__(checkpoint)
        self.placeholder = "<image>" if config.native else ROW
        self.patch_size = config.tower.patch_size
        self.side: int = self.hf.image_processor.size.height
        self.rows_per_tile = config.tower.positions // config.merge**2
        self.start_token, self.row_token, self.end_token = map(self.hf.token_id, (START, ROW, END))

    def hf_processor(self) -> HFProcessor:
        folder = self.checkpoint.tokenizer_folder
        # The authors train with tokenizer.model where there is one, even beside a tokenizer.json.
        bare = self.config.native and (folder / "tokenizer.model").is_file()
        tokenizer = sentencepiece_tokenizer(folder) if bare else self.checkpoint.load_tokenizer()
        hf = HFProcessor(self.config.image_processor, tokenizer)
        hf.make_ordinary(_GROUNDING)
        return hf

    def plan(self, size: Size, slot: Slot[InternVLOptions]) -> InternVLPlan:
        settings, tile = self.hf.image_processor, Size(self.side, self.side)
        limits = self._tile_limits(slot.options)
        columns, rows = get_optimal_tiled_canvas((size.height, size.width), tile, *limits) if limits else (1, 1)
        grid = Grid(rows, columns)
        count = grid.area + (settings.use_thumbnail and grid.area > 1)
        padded = settings.pad2square and not limits  # the authors pad after they cut, when tiles are square already
        return InternVLPlan((tile,) * count, self._tokens(count), self.row_token, grid, padded)

    def tiles(self, image: Image, plan: InternVLPlan) -> list[Tensor]:
        resample, tile = self.hf.image_processor.resample, plan.tiles[0]
        if plan.padded:
            return [as_tile(pad_to_square(image, self.side, resample, self.hf.mean_color()))]
        crops = cut_tiles(resize(image, plan.grid.size(self.side), resample), tile)
        return crops if len(crops) == len(plan.tiles) else [*crops, as_tile(resize(image, tile, resample))]

    def plan_embeddings(self, item: ImageEmbeddings, slot: Slot[InternVLOptions]) -> ImagePlan:
        return ImagePlan((), self._tokens(item.count_tiles(self.rows_per_tile)), self.row_token)

    def dummy_sizes(self, options: InternVLOptions) -> list[Size]:
        _, most = self._tile_limits(options) or (1, 1)
        return [Grid(1, most).size(self.side)]

    def _tokens(self, tiles: int) -> tuple[int, ...]:
        return (self.start_token, *[self.row_token] * (tiles * self.rows_per_tile), self.end_token)

    def _tile_limits(self, options: InternVLOptions) -> tuple[int, int] | None:
        """The fewest and the most tiles in a grid, or None if the image is not cut."""
        settings = self.hf.image_processor
        if not (settings.crop_to_patches if options.dynamic_image_size is None else options.dynamic_image_size):
            return None
        fewest = options.min_dynamic_patch or settings.min_patches
        most = options.max_dynamic_patch or settings.max_patches
        if fewest > most:
            raise InputError(f"min_dynamic_patch is {fewest}, but max_dynamic_patch is only {most}; change one")
        return fewest, most
