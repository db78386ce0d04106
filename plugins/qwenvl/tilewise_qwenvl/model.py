"""A ViT with 2-D rotary positions reads the whole image, and a merger makes a row of each 2 by 2 patches.

Qwen2.5-VL attends within windows in most layers. Qwen3-VL also merges the states of a few earlier layers, which the
decoder adds after its own first layers ("DeepStack").
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from tilewise.contract import Checkpoint, Grid, Jagged, ModelSpec, Tiles, VisionModel
from tilewise.layers import MLP, ViT, merge_each_tile, position_frequencies, rotary_angles, turn_template
from tilewise_qwenvl.config import QwenVLConfig, read_config
from tilewise_qwenvl.processor import QwenVLPlan, QwenVLProcessor
from tilewise_qwenvl.weights import weight_map


class Merger(nn.Module):
    def __init__(self, config: QwenVLConfig, *, norm_squares: bool = False) -> None:
        """The norm is over each patch, or over each square of them."""
        super().__init__()
        square = config.tower.width * config.merge**2
        self.side, self.norm_width = config.merge, square if norm_squares else config.tower.width
        self.norm = replace(config.tower, width=self.norm_width).make_norm()
        self.mlp = MLP(square, square, config.decoder.width, "gelu")

    def forward(self, states: Jagged, grids: tuple[Grid, ...]) -> Tensor:  # [rows, decoder width]
        squares = merge_each_tile(states, grids, self.side).values
        return self.mlp(self.norm(squares.view(-1, self.norm_width)).view_as(squares))


class QwenVLVision(VisionModel[QwenVLPlan]):
    def __init__(self, config: QwenVLConfig) -> None:
        super().__init__()
        self.config = config
        self.tower = ViT(config.tower)
        self.merger = Merger(config)
        self.deepstack = nn.ModuleList(Merger(config, norm_squares=True) for _ in config.deepstack)

    def encode(self, tiles: Tiles) -> Jagged:
        config = self.config
        frequencies = position_frequencies(config.rope_theta, config.tower.head_dim // 4)
        angles = rotary_angles(tiles.grids, by_row=frequencies, by_column=frequencies)
        states = self.tower.states_after([config.tower.layers, *config.deepstack], tiles, angles=angles)
        blocks = [merger(own, tiles.grids) for merger, own in zip([self.merger, *self.deepstack], states, strict=True)]
        return Jagged.from_lengths(torch.cat(blocks, dim=1), [grid.area // config.merge**2 for grid in tiles.grids])


def model_spec(checkpoint: Checkpoint) -> ModelSpec:
    config = read_config(checkpoint)
    processor = QwenVLProcessor(checkpoint, config)
    has_template = checkpoint.chat_template() or processor.hf.tokenizer.chat_template
    system = "You are a helpful assistant." if config.generation < 3 else None
    return ModelSpec(
        processor=processor,
        vision=partial(QwenVLVision, config),
        decoder=config.decoder,
        weights=partial(weight_map, config),
        chat_template=None if has_template else turn_template(system, image=processor.placeholder),
        stop_tokens=["<|im_end|>", "<|endoftext|>"],
    )
