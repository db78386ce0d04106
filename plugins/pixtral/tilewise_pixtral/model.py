"""A ViT with 2-D rotary positions reads the whole image. Mistral Small then merges each 2 by 2 patches into one row."""

from functools import partial

from torch import nn

from tilewise.contract import Checkpoint, ImagePlan, Jagged, ModelSpec, Tiles, VisionModel
from tilewise.layers import MLP, Linear, RMSNorm, ViT, merge_each_tile, position_frequencies, rotary_angles
from tilewise_pixtral.config import PixtralConfig, read_config
from tilewise_pixtral.processor import choose_processor
from tilewise_pixtral.weights import weight_map


class PixtralVision(VisionModel[ImagePlan]):
    def __init__(self, config: PixtralConfig) -> None:
        super().__init__()
        self.config = config
        width, text_width = config.tower.width, config.decoder.width
        self.tower = ViT(config.tower)
        self.norm = nn.Identity() if config.norm_eps is None else RMSNorm(width, config.norm_eps)
        if config.merge:
            self.merger = Linear(width * config.merge**2, width, bias=False)
        self.projector = MLP(width, text_width, text_width, config.projector_activation, bias=config.projector_bias)

    def encode(self, tiles: Tiles) -> Jagged:
        frequencies = position_frequencies(self.config.rope_theta, self.config.tower.head_dim // 2)
        angles = rotary_angles(tiles.grids, by_row=frequencies[::2], by_column=frequencies[1::2])
        states = self.tower(tiles, angles=angles)
        states = states.with_values(self.norm(states.values))
        if side := self.config.merge:
            squares = merge_each_tile(states, tiles.grids, side)
            by_channel = squares.values.unflatten(1, (side**2, -1)).transpose(1, 2)  # as a convolution reads them
            states = squares.with_values(self.merger(by_channel.flatten(1)))
        return states.with_values(self.projector(states.values))


def model_spec(checkpoint: Checkpoint) -> ModelSpec:
    config = read_config(checkpoint)
    processor = choose_processor(checkpoint, config)
    return ModelSpec(
        processor=processor,
        vision=partial(PixtralVision, config),
        decoder=config.decoder,
        weights=partial(weight_map, config),
        chat_template=processor.chat_template(),
        stop_tokens=["</s>"],
    )
