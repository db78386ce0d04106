"""A small random InternVL, for the server's tests and its soak."""

from tilewise import testing

ROWS_PER_TILE, WIDTH, CONTEXT = 16, 64, 2048


def save_internvl(folder, tile=448):
    """It has the published grids of up to 12 tiles and a thumbnail. A tile of any size has 8x8 patches."""
    tokenizer = testing.small_tokenizer(["<|im_start|>", "<|im_end|>", "<img>", "</img>", "<IMG_CONTEXT>"])
    decoder = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "max_position_embeddings": CONTEXT}
    config = {
        "model_type": "internvl_chat",
        "vision_config": {"image_size": tile, "patch_size": tile // 8},
        "llm_config": decoder,
        "template": "Hermes-2",
        "force_image_size": tile,
        "dynamic_image_size": True,
        "max_dynamic_patch": 12,
        "use_thumbnail": True,
        "ps_version": "v2",
    }

    def edit(weights):
        return {name: w[None] if name.endswith("position_embedding") else w for name, w in weights.items()}

    return testing.save_checkpoint(folder, testing.shrink(config, tokenizer, width=WIDTH), tokenizer, edit=edit)
