"""InternViT, whose patches are folded into rows and projected by an MLP, before a language model."""

from functools import partial

from torch import nn

from tilewise.contract import Checkpoint, Jagged, ModelSpec, Tiles, VisionModel
from tilewise.layers import MLP, ViT, merge_patches
from tilewise_internvl.chat import chat_template, stop_tokens
from tilewise_internvl.config import Config, read_config
from tilewise_internvl.processor import InternVLPlan, InternVLProcessor
from tilewise_internvl.weights import weight_map


class InternVLVision(VisionModel[InternVLPlan]):
    def __init__(self, config: Config) -> None:
        super().__init__()
        merged, width = config.tower.width * config.merge**2, config.decoder.width
        self.merge, self.transposed = config.merge, config.transposed
        self.tower = ViT(config.tower)
        self.norm = nn.LayerNorm(merged)
        self.projector = MLP(merged, width, width, config.activation)

    def encode(self, tiles: Tiles) -> Jagged:
        grid = tiles.grids[0]  # all tiles have one size
        side = grid.rows // self.merge
        patches = self.tower(tiles).values.unflatten(0, (len(tiles), -1))[:, 1:]  # without the class token
        rows = self.projector(self.norm(merge_patches(patches.flatten(0, 1), grid, self.merge)))
        if self.transposed:
            rows = rows.unflatten(0, (-1, side, side)).transpose(1, 2).flatten(0, 2)
        return Jagged.from_lengths(rows, [side * side] * len(tiles))


def model_spec(checkpoint: Checkpoint) -> ModelSpec:
    config = read_config(checkpoint)
    conversation = checkpoint.config.get("template") if config.native else "internvl2_5"
    published = None if config.native else checkpoint.chat_template()
    return ModelSpec(
        processor=InternVLProcessor(checkpoint, config),
        vision=partial(InternVLVision, config),
        decoder=config.decoder,
        weights=partial(weight_map, config),
        chat_template=published or chat_template(conversation, checkpoint.config.get("system_message")),
        stop_tokens=stop_tokens(conversation),
    )
