"""What the weights are called in each layout."""

from collections.abc import Collection, Mapping
from functools import partial

from torch import Tensor

from tilewise.contract import WeightMap
from tilewise.layers import ORIGINAL_LLAMA, prefix_of, transformers_renames
from tilewise_pixtral.config import PixtralConfig

_BOTH = {
    r"^vision\.tower\.embeddings\.patch_embedding": "vision.tower.patch_conv",
    r"^vision\.tower\.pre_layernorm": "vision.tower.ln_pre",
    r"^vision\.tower\.layers": "vision.tower.transformer.layers",
    r"^(vision.*)\.self_attn": r"\1.attention",
    r"^(vision.*)\.mlp": r"\1.feed_forward",
    r"layer_norm1": "attention_norm",
    r"layer_norm2": "ffn_norm",
    r"out_proj": "o_proj",
    r"^vision\.merger": "vision.patch_merger.merging_layer",
}
_MISTRAL = {
    **ORIGINAL_LLAMA,
    **_BOTH,
    r"^vision\.tower": "vision_encoder",
    r"^vision\.norm": "pre_mm_projector_norm",
    r"^vision\.patch_merger": "patch_merger",
    r"^vision\.projector\.fc1": "vision_language_adapter.w_in",
    r"^vision\.projector\.fc2": "vision_language_adapter.w_out",
    r"^decoder\.": "",
    r"self_attn": "attention",
    r"\.([qkvo])_proj": r".w\1",
}


def weight_map(config: PixtralConfig, names: Collection[str]) -> WeightMap:
    if "tok_embeddings.weight" in names:
        return WeightMap(_MISTRAL, read=partial(_read_mistral, config))
    tower = prefix_of("ln_pre.weight", names, "vision_tower.")
    return WeightMap(_BOTH | transformers_renames(names, tower))


def _read_mistral(config: PixtralConfig, weights: Mapping[str, Tensor], name: str) -> Tensor:
    """In both towers Mistral rotates neighbouring channels together, where we rotate the two halves of a head."""
    if not name.endswith(("wq.weight", "wk.weight")):
        return weights[name]
    head_dim = (config.tower if name.startswith("vision") else config.decoder).head_dim
    return weights[name].unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
