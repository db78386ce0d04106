"""Parts of a `WeightMap` that many families share."""

from collections.abc import Collection

ORIGINAL_LLAMA = {  # the names in Llama's first release, which decoders that descend from its code keep
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    r"mlp\.gate_proj": "feed_forward.w1",
    r"mlp\.down_proj": "feed_forward.w2",
    r"mlp\.up_proj": "feed_forward.w3",
}
TIMM_VIT = {  # the names within a layer of timm's ViT, which towers that descend from its code keep
    r"^(vision\..*)self_attn": r"\1attn",
    r"\.attn\.qkv_proj": ".attn.qkv",
    r"\.attn\.out_proj": ".attn.proj",
    r"layer_norm(\d)": r"norm\1",
}


def prefix_of(landmark: str, names: Collection[str], default: str) -> str:
    """transformers has nested its modules in several ways, so each is found by a weight that it always has."""
    return next((name.removesuffix(landmark) for name in names if name.endswith(landmark)), default)


def decoder_renames(names: Collection[str], default: str = "language_model.model.") -> dict[str, str]:
    """From our decoder to transformers', wherever these names have it."""
    layers = prefix_of("embed_tokens.weight", names, default)
    head = prefix_of("lm_head.weight", names, "language_model." if layers == "language_model.model." else "")
    return {r"^decoder\.lm_head\.": f"{head}lm_head.", r"^decoder\.": layers}


def transformers_renames(names: Collection[str], tower: str) -> dict[str, str]:
    """For transformers' usual three parts. `tower` is the prefix of its tower, and these go after any other renames.

    Our `tower` is that tower. The rest of our vision model is its `multi_modal_projector`, with `projector` as the MLP.
    """
    return decoder_renames(names) | {
        r"^vision\.tower\.": tower,
        r"^vision\.projector\.fc": "vision.linear_",
        r"^vision\.": prefix_of("linear_1.weight", names, "multi_modal_projector."),
    }
