"""A SigLIP tower, whose patches are folded into rows and projected, before a Llama decoder."""

from typing import Any

from tilewise.contract import Checkpoint, DecoderConfig, Jagged, ModelSpec, Tiles, VisionModel, WeightMap
from tilewise.layers import Linear, ViT, ViTConfig, bucketed_positions, merge_patches
from tilewise_smolvlm.processor import SmolVLMPlan, SmolVLMProcessor

WEIGHTS = WeightMap(
    {
        r"^decoder\.lm_head": "lm_head",
        r"^decoder": "model.text_model",
        r"^vision\.tower\.layers": "model.vision_model.encoder.layers",
        r"^vision\.tower": "model.vision_model",
        r"^vision\.projector": "model.connector.modality_projection.proj",
    }
)


class SmolVLMVision(VisionModel[SmolVLMPlan]):
    def __init__(self, config: Any) -> None:
        super().__init__()
        vision = config.vision_config
        self.side, self.merge = vision.image_size // vision.patch_size, config.scale_factor
        self.tower = ViT(ViTConfig.from_hf(vision))
        self.projector = Linear(vision.hidden_size * self.merge**2, config.text_config.hidden_size, bias=False)

    def encode(self, tiles: Tiles) -> Jagged:
        grid = tiles.grids[0]  # all tiles have one size
        states = self.tower(tiles, bucketed_positions(grid, self.side).repeat(len(tiles)))
        rows = self.projector(merge_patches(states.values, grid, self.merge))
        return Jagged.from_lengths(rows, [grid.area // self.merge**2] * len(tiles))


def model_spec(checkpoint: Checkpoint) -> ModelSpec:
    config = checkpoint.load_config()
    return ModelSpec(
        processor=SmolVLMProcessor(checkpoint, config),
        vision=lambda: SmolVLMVision(config),
        decoder=DecoderConfig.from_hf(config.text_config, tied=config.tie_word_embeddings),
        weights=lambda names: WEIGHTS,
        stop_tokens=["<end_of_utterance>"],
    )
