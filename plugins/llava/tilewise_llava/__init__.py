"""LLaVA-1.5, LLaVA-Interleave, LLaVA-NeXT and LLaVA-OneVision."""

from tilewise import contract

TILEWISE_CONTRACT = 1


@contract.hookimpl
def tilewise_model(checkpoint: "contract.Checkpoint") -> "contract.ModelSpec | None":
    config = checkpoint.config
    if config.get("model_type") not in ("llava", "llava_next", "llava_onevision"):
        return None
    if (config.get("vision_config") or {}).get("model_type") == "pixtral":
        return None
    from tilewise_llava.model import model_spec

    return model_spec(checkpoint)
