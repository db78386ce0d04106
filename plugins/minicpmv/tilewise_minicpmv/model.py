"""A SigLIP tower for tiles of any shape and a resampler, before Llama 3 (2.5) or Qwen2 (2.6)."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tilewise.contract import Checkpoint, Grid, Jagged, ModelSpec, Tiles, VisionModel, WeightMap
from tilewise.layers import ViT
from tilewise_minicpmv.config import V2_5, MiniCPMVConfig, read_config
from tilewise_minicpmv.processor import MiniCPMVPlan, MiniCPMVProcessor
from tilewise_minicpmv.resampler import Resampler

_RENAMES = {
    r"^decoder\.lm_head": "llm.lm_head",
    r"^decoder": "llm.model",
    r"^vision\.tower\.layers": "vpm.encoder.layers",
    r"^vision\.tower": "vpm",
    r"^vision\.resampler": "resampler",
    r"^resampler\.([qkv])_proj\.(weight|bias)": r"resampler.attn.in_proj_\2:\1",
    r"^resampler\.out_proj": "resampler.attn.out_proj",
    r"^resampler\.proj\.weight": "resampler.proj",
}


def _read(weights: Mapping[str, Tensor], name: str) -> Tensor:
    name, _, third = name.partition(":")
    if third:
        return weights[name].unflatten(0, (3, -1))["qkv".index(third)]
    return weights[name].T if name == "resampler.proj" else weights[name]


class MiniCPMVVision(VisionModel[MiniCPMVPlan]):
    def __init__(self, config: MiniCPMVConfig) -> None:
        super().__init__()
        self.tower = ViT(config.tower)
        self.resampler = Resampler(config.tower.width, config.decoder.width, config.queries)
        self.side = math.isqrt(config.tower.positions)
        # 2.5's authors hand the tower a tile's patches as one long row, so only the table's first row is used.
        self.as_strip = config.version is V2_5

    def encode(self, tiles: Tiles) -> Jagged:
        grids = [Grid(1, grid.area) if self.as_strip else grid for grid in tiles.grids]
        positions = torch.cat([_positions(grid, self.side) for grid in grids])
        return self.resampler(self.tower(tiles, positions), tiles.grids)


def _positions(grid: Grid, side: int) -> Tensor:  # [patches]
    """Rows of the position table. `bucketed_positions` rounds otherwise, and differs at about one length in six."""
    edges = _steps(1 / side, 1 / side, side - 1)
    rows, columns = (torch.bucketize(_steps(0, (1 / torch.tensor(n)).item(), n), edges, right=True) for n in grid)
    return (rows[:, None] * side + columns).flatten()


def _steps(start: float, step: float, count: int) -> Tensor:  # float32 [count]
    """The authors' `torch.arange` as x86 computes it, so that every machine picks the same rows.

    It fills pairs of vectors of eight, each counting on from its own rounded first value, and then the rest singly.
    """
    index = torch.arange(count, dtype=torch.float64)
    lane = torch.where(index < count - count % 16, index % 8, 0)
    return ((start + (index - lane) * step).float() + lane * step).float()


def model_spec(checkpoint: Checkpoint) -> ModelSpec:
    config = read_config(checkpoint.config)
    processor = MiniCPMVProcessor(checkpoint, config)
    unused = [rf"^vpm\.encoder\.layers\.{layer}\." for layer in config.dropped_layers]
    # 2.5's published template always opens the assistant's turn, and the one that fine-tuning saves never does.
    sound_template = "add_generation_prompt" in str(processor.hf.tokenizer.chat_template)
    return ModelSpec(
        processor=processor,
        vision=lambda: MiniCPMVVision(config),
        decoder=config.decoder,
        weights=lambda names: WeightMap(_RENAMES, unused, _read),
        chat_template=None if sound_template else config.version.chat_template,
        stop_tokens=config.version.stop_tokens,
    )
