"""What the weights are called in each layout."""

from collections.abc import Collection, Mapping
from functools import partial

from torch import Tensor

from tilewise.contract import WeightMap
from tilewise_pixtral.config import PixtralConfig

_TOWER = {
    r"^vision\.tower\.embeddings\.patch_embedding": "vision.tower.patch_conv",
    r"^vision\.tower\.pre_layernorm": "vision.tower.ln_pre",
    r"^vision\.tower\.layers": "vision.tower.transformer.layers",
    r"^(vision.*)\.self_attn": r"\1.attention",
    r"^(vision.*)\.mlp": r"\1.feed_forward",
    r"layer_norm1": "attention_norm",
    r"layer_norm2": "ffn_norm",
    r"out_proj": "o_proj",
}
_TRANSFORMERS = {
    **_TOWER,
    r"^vision\.tower": "vision_tower",
    r"^vision\.norm": "multi_modal_projector.norm",
    r"^vision\.merger": "multi_modal_projector.patch_merger.merging_layer",
    r"^vision\.projector\.fc": "multi_modal_projector.linear_",
    r"^decoder\.lm_head": "language_model.lm_head",
    r"^decoder": "language_model.model",
}
_TRANSFORMERS_MODULES = {  # a trainer that saves the state dict itself writes the names that the modules have
    **_TRANSFORMERS,
    r"^language_model\.model": "model.language_model",
    r"^language_model\.lm_head": "lm_head",
    r"^(vision_tower|multi_modal_projector)": r"model.\1",
}
_MISTRAL = {
    **_TOWER,
    r"^vision\.tower": "vision_encoder",
    r"^vision\.norm": "pre_mm_projector_norm",
    r"^vision\.merger": "patch_merger.merging_layer",
    r"^vision\.projector\.fc1": "vision_language_adapter.w_in",
    r"^vision\.projector\.fc2": "vision_language_adapter.w_out",
    r"^decoder\.": "",
    r"embed_tokens": "tok_embeddings",
    r"lm_head": "output",
    r"input_layernorm": "attention_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn": "attention",
    r"\.([qkvo])_proj": r".w\1",
    r"\.mlp": ".feed_forward",
    r"\.gate_proj": ".w1",
    r"\.down_proj": ".w2",
    r"\.up_proj": ".w3",
}


def weight_map(config: PixtralConfig, names: Collection[str]) -> WeightMap:
    if "tok_embeddings.weight" in names:
        return WeightMap(_MISTRAL, read=partial(_read_mistral, config))
    return WeightMap(_TRANSFORMERS_MODULES if "model.vision_tower.ln_pre.weight" in names else _TRANSFORMERS)


def _read_mistral(config: PixtralConfig, weights: Mapping[str, Tensor], name: str) -> Tensor:
    """In both towers Mistral rotates neighbouring channels together, where we rotate the two halves of a head."""
    if not name.endswith(("wq.weight", "wk.weight")):
        return weights[name]
    head_dim = config.tower.width // config.tower.heads if name.startswith("vision") else config.decoder.head_dim
    return weights[name].unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
