"""The published settings of one model of each generation."""

from tilewise import testing

TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"

_QWEN2 = {
    "hidden_size": 1536,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "num_hidden_layers": 28,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "sliding_window": 32768,
    "use_sliding_window": False,
}
CONFIGS = {
    "2": _QWEN2
    | {
        "model_type": "qwen2_vl",
        "tie_word_embeddings": True,
        "vision_config": {"depth": 32, "embed_dim": 1280, "hidden_size": 1536, "mlp_ratio": 4, "num_heads": 16},
    },
    "2.5": _QWEN2
    | {
        "model_type": "qwen2_5_vl",
        "tie_word_embeddings": False,
        "vision_config": {"depth": 32, "hidden_size": 1280, "out_hidden_size": 1536, "num_heads": 16},
    },
    "3": {
        "model_type": "qwen3_vl",
        "tie_word_embeddings": True,
        "text_config": {
            "hidden_size": 2560,
            "head_dim": 128,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 262144,
            "rope_theta": 5e6,
            "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
        },
        "vision_config": {"depth": 27, "hidden_size": 1152, "out_hidden_size": 2560, "num_heads": 16},
    },
}
_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "temporal_patch_size": 2, "merge_size": 2}
PREPROCESSORS = {
    **dict.fromkeys(["2", "2.5"], _PIXELS | {"patch_size": 14, "min_pixels": 3136, "max_pixels": 12845056}),
    "3": _PIXELS
    | {
        "patch_size": 16,
        "size": {"shortest_edge": 65536, "longest_edge": 16777216},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    },
}


def tokenizer():
    return testing.small_tokenizer(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *TOKENS.values()])


def full_size(generation):
    """The arguments of `save_metadata`."""
    own = tokenizer()
    ids = {name: own.convert_tokens_to_ids(token) for name, token in TOKENS.items()}
    return CONFIGS[generation] | ids, own, {"preprocessor_config.json": dict(PREPROCESSORS[generation])}


def small(generation):
    """Three layers in each part, so that one follows the global layer and the layers that take early features."""
    config, own, files = full_size(generation)
    config = testing.shrink(config, own, layers=3, vision_layers=3)
    lists = {"2.5": {"fullatt_block_indexes": [1]}, "3": {"deepstack_visual_indexes": [0, 1]}}
    config["vision_config"] |= lists.get(generation, {})
    # With heads this narrow, the published base would leave the columns' frequencies almost still.
    config.get("text_config", config)["rope_theta"] = 100.0
    files["preprocessor_config.json"]["max_pixels"] = 200_000
    return config, own, files
