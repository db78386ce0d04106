"""An image is shrunk to fit a longest edge and stretched to whole rows. It is one tile, spelled out line by line."""

from typing import Any

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor
from transformers.models.pixtral.image_processing_pil_pixtral import (
    PixtralImageProcessorPil,
    get_resize_output_image_size,
)

from tilewise.contract import (
    Checkpoint,
    CheckpointError,
    Grid,
    HFProcessor,
    ImagePlan,
    LongestEdge,
    MultiModalProcessor,
    Options,
    Size,
    Slot,
    require,
)
from tilewise.layers import as_tile, resize, shape_only
from tilewise_pixtral.config import PixtralConfig
from tilewise_pixtral.tokenizer import load_tokenizer, mistral_template

_TOKENS = {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}


class PixtralOptions(Options):
    size: LongestEdge | None = None


class PixtralProcessor(MultiModalProcessor[PixtralOptions, ImagePlan]):
    """Gives transformers' tokens and pixels."""

    options_type = PixtralOptions
    low_detail = PixtralOptions(size=LongestEdge(longest_edge=512))

    def __init__(self, checkpoint: Checkpoint, config: PixtralConfig) -> None:
        self.config, self.patch_size = config, config.tower.patch_size
        super().__init__(checkpoint)
        names = _TOKENS | checkpoint.json("processor_config.json")
        ids = {key: self.hf.token_id(names[key]) for key in _TOKENS}
        for key in _TOKENS:
            if (stated := config.token_ids.get(f"{key}_id")) not in (None, ids[key]):
                raise CheckpointError(
                    f"{key}_id is {stated} in the config, but {names[key]} is {ids[key]} in the tokenizer; "
                    "pass the model's own as `tokenizer`"
                )
        self.placeholder = names["image_token"]
        self.row_token, self.break_token, self.end_token = ids.values()

    def hf_processor(self) -> HFProcessor:
        images = self.checkpoint.load_image_processor()
        require("do_resize", images.do_resize, True)
        require("do_center_crop", bool(images.do_center_crop), False)
        if not images.size.longest_edge:
            raise CheckpointError(f"size is {dict(images.size)} in the image processor, but must have a longest_edge")
        # The saved size is the tower's. transformers' combined processor overrides it on every call.
        images.patch_size = {"height": self.config.cell, "width": self.config.cell}
        converted = (self.checkpoint.tokenizer_folder / "tokenizer.json").is_file()
        tekken = {} if converted else self.checkpoint.tokenizer_json("tekken.json")
        return HFProcessor(images, load_tokenizer(self.checkpoint, tekken))

    def chat_template(self) -> str:
        """The checkpoint's if it knows of images, and otherwise the format that the model was trained with."""
        for template in self._templates():
            if isinstance(template, str) and self.placeholder in template:
                # Pixtral-12B's first template looks for a part's text under a key that no client uses.
                return template.replace('{{- chunk["content"] }}', '{{- chunk["text"] }}')
        return mistral_template(system_turns=self.config.merge is not None)

    def plan(self, size: Size, slot: Slot[PixtralOptions]) -> ImagePlan:
        grid = self._grid(size, self._longest_edge(slot.options))
        line = (self.row_token,) * grid.columns + (self.break_token,)
        return ImagePlan((grid.size(self.config.cell),), (*(line * grid.rows)[:-1], self.end_token), self.row_token)

    def tiles(self, image: Image, plan: ImagePlan) -> list[Tensor]:
        return [as_tile(resize(image, plan.tiles[0], self.hf.image_processor.resample))]

    def dummy_sizes(self, options: PixtralOptions) -> list[Size]:
        edge = self._longest_edge(options)
        return [Size(edge, edge)]

    def _longest_edge(self, options: PixtralOptions) -> int:
        return (options.size or self.hf.image_processor.size).longest_edge

    def _grid(self, size: Size, edge: int) -> Grid:
        sides = get_resize_output_image_size(shape_only(size), edge, self.config.cell, "channels_first")
        return Grid(*(max(1, side // self.config.cell) for side in sides))  # it shrinks a thin side to nothing

    def _templates(self) -> list[Any]:
        return [self.checkpoint.chat_template(), self.hf.tokenizer.chat_template]


class MistralProcessor(PixtralProcessor):
    """Gives mistral-common's tokens and pixels."""

    def hf_processor(self) -> HFProcessor:
        tekken = self.checkpoint.tokenizer_json("tekken.json")
        settings = tekken.get("multimodal") or tekken.get("image") or {}
        images = PixtralImageProcessorPil(  # its default normalisation is mistral-common's
            size={"longest_edge": settings.get("max_image_size", self.config.longest_edge)},
            patch_size={"height": self.config.cell, "width": self.config.cell},
        )
        return HFProcessor(images, load_tokenizer(self.checkpoint, tekken))

    def tiles(self, image: Image, plan: ImagePlan) -> list[Tensor]:
        """torch's cubic filter is OpenCV's: sharper than Pillow's, and it does not smooth an image that it shrinks."""
        width, height = plan.tiles[0]
        # In float32 torch misplaces the samples of a long side. Taking one channel at a time keeps the memory down.
        channels = [
            F.interpolate(as_tile(image.getchannel(band))[None, None].double(), (height, width), mode="bicubic")[0, 0]
            for band in image.getbands()
        ]
        return [torch.stack(channels, dim=-1).float()]  # neither rounded nor clipped

    def _grid(self, size: Size, edge: int) -> Grid:
        ratio = max(1.0, max(size) / edge)
        # It rounds the shrunken sides where transformers rounds them down.
        return Grid(*(-(-max(1, round(side / ratio)) // self.config.cell) for side in (size.height, size.width)))

    def _templates(self) -> list[Any]:
        return [self.hf.tokenizer.chat_template]


def choose_processor(checkpoint: Checkpoint, config: PixtralConfig) -> PixtralProcessor:
    """Mistral Small 3.2 has weights for transformers but no processor: it leaves that to mistral-common."""
    kind = PixtralProcessor if checkpoint.image_settings() and config.layout == "transformers" else MistralProcessor
    return kind(checkpoint, config)
