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
from tilewise.layers import as_tile, cut_tiles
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
        self._image = self._ids(self.slicer.im_start, self.slicer.im_end)
        self._slice = self._ids(self.slicer.slice_start, self.slicer.slice_end)
        self._newline = self.hf.encode("\n")

    def hf_processor(self) -> HFProcessor:
        hf = HFProcessor(self._load_slicer(), self.checkpoint.load_tokenizer(self.config.version.tokenizer))
        hf.make_ordinary(_GROUNDING)
        return hf

    def plan(self, size: Size, slot: Slot[MiniCPMVOptions]) -> MiniCPMVPlan:
        grid = self.slicer.grid(size, self._limit(slot.options))
        return MiniCPMVPlan(self.slicer.tiles(size, grid), self._tokens(grid, slot), self.row_token, grid)

    def tiles(self, image: Image, plan: MiniCPMVPlan) -> list[Tensor]:
        overview = as_tile(image.resize(plan.tiles[0], Resampling.BICUBIC))
        if plan.grid == NO_SLICES:
            return [overview]
        piece = plan.tiles[1]
        canvas = image.resize((piece.width * plan.grid.columns, piece.height * plan.grid.rows), Resampling.BICUBIC)
        return [overview, *cut_tiles(canvas, piece)]

    def plan_embeddings(self, item: ImageEmbeddings, slot: Slot[MiniCPMVOptions]) -> ImagePlan:
        shape, queries = list(item.values.shape), self.config.queries
        tiles, rest = divmod(item.rows, queries)
        if rest or (len(shape) > 2 and shape[-2] not in (queries, item.rows)):
            raise InputError(f"embeddings of shape {shape} are not [slices, {queries}, width]")
        if item.size is None:
            if tiles > 1:
                raise InputError(f"the grid of {tiles} slices is unknown; give the image's size in image_sizes")
            return ImagePlan((), self._tokens(NO_SLICES, slot), self.row_token)
        limit = self._limit(slot.options)
        grid = self.slicer.grid(item.size, limit)
        if tiles != 1 + grid.area:
            raise InputError(
                f"the embeddings have {tiles} slices, but a {item.size.width}x{item.size.height} image has "
                f"{1 + grid.area}, counting its overview, with max_slice_nums={limit}; "
                "give the (width, height) and the max_slice_nums that they were made with"
            )
        return ImagePlan((), self._tokens(grid, slot), self.row_token)

    def dummy_sizes(self, options: MiniCPMVOptions) -> list[Size]:
        return [self.slicer.costliest(self._limit(options))]

    def _limit(self, options: MiniCPMVOptions) -> int:
        return options.max_slice_nums or self.slicer.max_slice_nums

    def _tokens(self, grid: Grid, slot: Slot[MiniCPMVOptions]) -> tuple[int, ...]:
        rows = (self.row_token,) * self.config.queries
        overview = _between(self._image, rows)
        numbered = self.slicer.use_image_id if slot.options.use_image_id is None else slot.options.use_image_id
        if self.config.version is V2_5:
            if numbered:
                raise InputError("use_image_id=True, but MiniCPM-V 2.5 has no tokens to number images; leave it out")
            return overview if grid == NO_SLICES else overview + _between(self._slice, self._lines(overview, grid))
        number = self.hf.encode(f"{self.slicer.im_id_start}{slot.index}{self.slicer.im_id_end}") if numbered else ()
        return number + overview + self._lines(_between(self._slice, rows), grid)

    def _lines(self, cell: tuple[int, ...], grid: Grid) -> tuple[int, ...]:
        return ((self._newline + cell * grid.columns) * grid.rows)[len(self._newline) :]

    def _ids(self, start: str, end: str) -> tuple[int, int]:
        return self.hf.token_id(start), self.hf.token_id(end)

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


def _between(marks: tuple[int, int], tokens: tuple[int, ...]) -> tuple[int, ...]:
    return (marks[0], *tokens, marks[1])
