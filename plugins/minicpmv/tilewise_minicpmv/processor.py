"""The tokens that stand for an image: its number, its overview, then its slices, a line for each row of them."""

from dataclasses import dataclass

from PIL.Image import Image, Resampling
from torch import Tensor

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
    validated,
)
from tilewise.layers import as_tile, cut_tiles, resize
from tilewise_minicpmv.config import V2_5, V2_6, MiniCPMVConfig
from tilewise_minicpmv.slicing import NO_SLICES, SliceLimit, Slicer

_GROUNDING = [f"<{end}{tag}>" for tag in ("ref", "box", "quad", "point") for end in ("", "/")]


class MiniCPMVOptions(Options):
    max_slice_nums: SliceLimit | None = None
    use_image_id: bool | None = None


@dataclass(frozen=True)
class MiniCPMVPlan(ImagePlan):
    grid: Grid  # of the slices


class MiniCPMVProcessor(MultiModalProcessor[MiniCPMVOptions, MiniCPMVPlan]):
    placeholder = "(<image>./</image>)"
    options_type = MiniCPMVOptions
    low_detail = MiniCPMVOptions(max_slice_nums=1)

    def __init__(self, checkpoint: Checkpoint, config: MiniCPMVConfig) -> None:
        self.config = config
        super().__init__(checkpoint)
        self.slicer: Slicer = self.hf.image_processor
        self.patch_size = self.slicer.patch_size
        self.row_token = self.hf.token_id(self.slicer.unk)
        for mark in (self.slicer.im_start, self.slicer.im_end, self.slicer.slice_start, self.slicer.slice_end):
            self.hf.token_id(mark)  # refuses a tokenizer that would spell it out

    def hf_processor(self) -> HFProcessor:
        hf = HFProcessor(self._load_slicer(), self.checkpoint.load_tokenizer(self.config.version.tokenizer))
        hf.make_ordinary(_GROUNDING)
        return hf

    def plan(self, size: Size, slot: Slot[MiniCPMVOptions]) -> MiniCPMVPlan:
        grid = self.slicer.grid(size, self._limit(slot.options))
        return MiniCPMVPlan(self.slicer.tiles(size, grid), self._tokens(grid, slot), self.row_token, grid)

    def tiles(self, image: Image, plan: MiniCPMVPlan) -> list[Tensor]:
        overview = as_tile(resize(image, plan.tiles[0], Resampling.BICUBIC))
        if plan.grid == NO_SLICES:
            return [overview]
        piece = plan.tiles[1]
        canvas = resize(image, (piece.width * plan.grid.columns, piece.height * plan.grid.rows), Resampling.BICUBIC)
        return [overview, *cut_tiles(canvas, piece)]

    def plan_embeddings(self, item: ImageEmbeddings, slot: Slot[MiniCPMVOptions]) -> ImagePlan:
        shape, queries = list(item.values.shape), self.config.queries
        if len(shape) > 2 and shape[-2] not in (queries, item.rows):
            raise InputError(f"embeddings of shape {shape} are not [slices, {queries}, width]")
        tiles = item.count_tiles(queries)
        if item.size is None and tiles == 1:
            return ImagePlan((), self._tokens(NO_SLICES, slot), self.row_token)
        plan = super().plan_embeddings(item, slot)
        if item.size and plan.rows != item.rows:
            raise InputError(
                f"the embeddings have {tiles} slices, but a {item.size.width}x{item.size.height} image has "
                f"{plan.rows // queries}, counting its overview, with max_slice_nums={self._limit(slot.options)}; "
                "give the (width, height) and the max_slice_nums that they were made with"
            )
        return plan

    def dummy_sizes(self, options: MiniCPMVOptions) -> list[Size]:
        return [self.slicer.costliest(self._limit(options))]

    def _limit(self, options: MiniCPMVOptions) -> int:
        return options.max_slice_nums or self.slicer.max_slice_nums

    def _tokens(self, grid: Grid, slot: Slot[MiniCPMVOptions]) -> tuple[int, ...]:
        marks, rows = self.slicer, self.slicer.unk * self.config.queries
        overview = marks.im_start + rows + marks.im_end
        numbered = marks.use_image_id if slot.options.use_image_id is None else slot.options.use_image_id
        if self.config.version is V2_5:
            if numbered:
                raise InputError("use_image_id=True, but MiniCPM-V 2.5 has no tokens to number images; leave it out")
            slices = "\n".join([overview * grid.columns] * grid.rows)
            return self.hf.encode(overview + (marks.slice_start + slices + marks.slice_end if slices else ""))
        number = f"{marks.im_id_start}{slot.index}{marks.im_id_end}" if numbered else ""
        slices = "\n".join([(marks.slice_start + rows + marks.slice_end) * grid.columns] * grid.rows)
        return self.hf.encode(number + overview + slices)

    def _load_slicer(self) -> Slicer:
        """Fine-tunes are saved without `preprocessor_config.json`, so `config.json` stands in for it."""
        config = self.checkpoint.config
        of_model = {"patch_size": self.config.tower.patch_size, "image_feature_size": self.config.queries}
        settings = {
            "max_slice_nums": 9 if "slice_config" in config else 1,
            "use_image_id": config.get("use_image_id", self.config.version is V2_6),
            "slice_mode": config.get("slice_mode", True),
            **of_model,
            **(config.get("slice_config") or {}),
            **self.checkpoint.json("preprocessor_config.json"),
        }
        for name, value in of_model.items():
            if settings[name] != value:
                raise CheckpointError(f"the preprocessor's {name} is {settings[name]}, but the model's is {value}")
        return validated(Slicer, settings, "the image settings")
