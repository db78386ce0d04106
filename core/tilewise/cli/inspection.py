"""What images cost a model, found without its weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tilewise.contract import ImagePlan, ModelSpec, Size, Slot
from tilewise.engine.profiling import estimate_step
from tilewise.engine.startup import GIB, open_model, step_limits
from tilewise.engine_args import EngineArgs
from tilewise.intake.images import ImageSource, is_data_url
from tilewise.intake.intake import Intake
from tilewise.intake.tile_boxes import Box, tile_boxes
from tilewise.runner.device import choose_device, choose_dtype
from tilewise.runner.weights import Model
from tilewise_kernels import KVCache


@dataclass(frozen=True)
class Tile:
    width: int
    height: int
    box: Box | None  # None for a tile that is all padding


@dataclass(frozen=True)
class ImageCost:
    name: str
    width: int
    height: int
    tiles: list[Tile]
    patches: int
    tokens: int
    rows: int
    context_share: float

    def __str__(self) -> str:
        shapes = Counter(f"{tile.width}x{tile.height}" for tile in self.tiles)
        return (
            f"{self.name}: {self.width}x{self.height}\n"
            f"  tiles    {', '.join(f'{count} of {shape}' for shape, count in shapes.items())}\n"
            f"  patches  {self.patches}\n"
            f"  tokens   {self.tokens} ({self.rows} take rows), {self.context_share:.1%} of the context"
        )


@dataclass(frozen=True)
class Memory:
    device: str
    dtype: str
    weight_bytes: int
    step_bytes: int
    step_tokens: int
    step_patches: int
    context_kv_bytes: int

    def __str__(self) -> str:
        return (
            f"memory on {self.device} in {self.dtype}, estimated\n"
            f"  weights  {self.weight_bytes / GIB:.2f} GiB, unquantized\n"
            f"  a step   {self.step_bytes / GIB:.2f} GiB ({self.step_tokens} tokens, {self.step_patches} patches)\n"
            f"  KV cache {self.context_kv_bytes / GIB:.2f} GiB for each full context"
        )


@dataclass(frozen=True)
class Report:
    model: str
    context: int
    images: list[ImageCost]
    memory: Memory | None = None

    def __str__(self) -> str:
        parts = [f"{self.model}: a context of {self.context} tokens", *self.images]
        if self.memory:
            parts.append(self.memory)
        elif len(self.images) > 1:
            tokens = sum(image.tokens for image in self.images)
            parts.append(f"together: {tokens} tokens, {tokens / self.context:.1%} of the context")
        return "\n".join(map(str, parts))


def inspect_images(args: EngineArgs, names: Sequence[str], sources: Sequence[ImageSource]) -> Report:
    checkpoint, spec, intake = open_model(args)
    options, costs = intake.planner.options(None), []
    for index, (name, source) in enumerate(zip(names, sources, strict=True)):
        plan = spec.processor.plan(source.size, Slot(index, len(sources), options))
        costs.append(_cost(f"image {index}" if is_data_url(name) else name, source.size, plan, spec, intake))
    return Report(checkpoint.name, intake.context, costs)


def inspect_dummies(args: EngineArgs) -> Report:
    checkpoint, spec, intake = open_model(args)
    costs = []
    for size, options, _ in intake.planner.dummies:
        settings = options.model_dump(exclude_unset=True, by_alias=True)
        plan = spec.processor.plan(size, Slot(0, 1, options))
        costs.append(_cost(f"dummy with {settings}" if settings else "dummy", size, plan, spec, intake))
    return Report(checkpoint.name, intake.context, costs, _memory(args, spec, intake))


def _cost(name: str, size: Size, plan: ImagePlan, spec: ModelSpec, intake: Intake) -> ImageCost:
    tiles = [Tile(*tile, box) for tile, box in zip(plan.tiles, tile_boxes(spec.processor, size, plan), strict=True)]
    patches, tokens = sum(plan.patches(spec.processor.patch_size)), len(plan.tokens)
    return ImageCost(name, size.width, size.height, tiles, patches, tokens, plan.rows, tokens / intake.context)


def _memory(args: EngineArgs, spec: ModelSpec, intake: Intake) -> Memory:
    config, device = spec.decoder, choose_device(args.device)
    dtype = choose_dtype(args.dtype, device)
    limits = step_limits(args, intake, device)
    return Memory(
        device=device.type,
        dtype=str(dtype).removeprefix("torch."),
        weight_bytes=sum(weight.numel() for weight in Model(spec, intake.context).parameters()) * dtype.itemsize,
        step_bytes=estimate_step(spec, intake, dtype, limits),
        step_tokens=limits.tokens,
        step_patches=max(limits.patches, intake.planner.largest_tile),
        context_kv_bytes=KVCache.block_bytes(config.layers, intake.context, config.kv_heads, config.head_dim, dtype),
    )
