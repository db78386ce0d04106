"""A SigLIP tower for tiles of any shape and a resampler, before Llama 3 (2.5) or Qwen2 (2.6)."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tilewise.contract import Checkpoint, Grid, Jagged, ModelSpec, Tiles, VisionModel, WeightMap
from tilewise.layers import ViT
from tilewise_minicpmv.config import V2_5, MiniCPMVConfig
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
        # 2.5's authors hand the tower a tile's patches as one long row, and the model was trained so.
        self.as_strip = config.version is V2_5

    def encode(self, tiles: Tiles) -> Jagged:
        grids = [Grid(1, grid.area) if self.as_strip else grid for grid in tiles.grids]
        positions = torch.cat([self._positions(grid) for grid in grids])
        return self.resampler(self.tower(tiles, positions), tiles.grids)

    def _positions(self, grid: Grid) -> Tensor:  # [patches]
        """Not `bucketed_positions`: this `arange` rounds otherwise, and at one length in five a patch changes row."""
        edges = torch.arange(1 / self.side, 1, 1 / self.side)
        fractions = (torch.arange(0, 1 - 1e-6, (1 / torch.tensor(length)).item()) for length in grid)
        rows, columns = (torch.bucketize(axis, edges, right=True) for axis in fractions)
        return (rows[:, None] * self.side + columns).flatten()


def model_spec(checkpoint: Checkpoint) -> ModelSpec:
    config = MiniCPMVConfig.read(checkpoint.config)
    processor = MiniCPMVProcessor(checkpoint, config)
    unused = [] if config.dropped_layer is None else [rf"^vpm\.encoder\.layers\.{config.dropped_layer}\."]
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
