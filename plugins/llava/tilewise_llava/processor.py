"""What all variants share, and LLaVA-1.5 and Interleave, which see an image as one square tile."""

from dataclasses import dataclass
from typing import Any

from PIL.Image import Image
from torch import Tensor

from tilewise.contract import (
    Checkpoint,
    ImageEmbeddings,
    ImagePlan,
    MultiModalProcessor,
    Options,
    OptionsT,
    PlanT,
    Size,
    Slot,
    require,
)
from tilewise.layers import as_tile, center_crop, pad_to_square, resize


class LlavaProcessor(MultiModalProcessor[OptionsT, PlanT]):
    """Patch and row counts come from the model's config, because older processor files lack them."""

    image_processors: tuple[str, ...]  # those of transformers that it stands in for

    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        super().__init__(checkpoint)
        named = checkpoint.json("processor_config.json").get("image_token", "<image>")
        self.placeholder = getattr(self.hf.tokenizer, "image_token", named)
        self.row_token = self.hf.token_id(self.placeholder)
        self.patch_size = config.vision_config.patch_size
        self.side: int = config.vision_config.image_size
        self.tile = Size(self.side, self.side)

        settings = self.hf.image_processor
        self.resample: int = settings.resample
        self.kind = type(settings).__name__.removesuffix("Pil")
        square = {"height": self.side, "width": self.side}
        require("image_processor_type", self.kind, *self.image_processors)
        require("do_resize", settings.do_resize, True)
        require("size", dict(settings.size), square, {"shortest_edge": self.side})
        if settings.do_center_crop:
            require("crop_size", dict(settings.crop_size), square)

    def plan_embeddings(self, item: ImageEmbeddings, slot: Slot[OptionsT]) -> ImagePlan:
        return ImagePlan((), (self.row_token,) * item.rows, self.row_token)

    def padded_tile(self, image: Image) -> Tensor:
        return as_tile(pad_to_square(image, self.side, self.resample, self.hf.mean_color()))


class OneTileOptions(Options):
    do_pad: bool | None = None


@dataclass(frozen=True)
class OneTilePlan(ImagePlan):
    padded: bool


class OneTileProcessor(LlavaProcessor[OneTileOptions, OneTilePlan]):
    options_type = OneTileOptions
    image_processors = ("CLIPImageProcessor", "LlavaImageProcessor", "SiglipImageProcessor")

    def __init__(self, checkpoint: Checkpoint, config: Any, rows: int) -> None:
        super().__init__(checkpoint, config)
        settings = self.hf.image_processor
        self.tokens = (self.row_token,) * rows
        # To the other two, do_pad means padding a batch to one size.
        self.pads = self.kind == "LlavaImageProcessor" and bool(settings.do_pad)
        self.crops = settings.size.shortest_edge is not None
        if self.crops and not self.pads:
            require("do_center_crop", settings.do_center_crop, True)

    def plan(self, size: Size, slot: Slot[OneTileOptions]) -> OneTilePlan:
        padded = self.pads if slot.options.do_pad is None else slot.options.do_pad
        return OneTilePlan((self.tile,), self.tokens, self.row_token, padded)

    def tiles(self, image: Image, plan: OneTilePlan) -> list[Tensor]:
        if plan.padded:
            return [self.padded_tile(image)]
        if self.crops:
            return [as_tile(center_crop(image, self.side, self.resample))]
        return [as_tile(resize(image, self.tile, self.resample))]

    def dummy_sizes(self, options: OneTileOptions) -> list[Size]:
        return [self.tile]
