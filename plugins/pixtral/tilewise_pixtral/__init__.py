"""Pixtral and Mistral Small 3.1 and 3.2, in transformers' layout and in Mistral's own."""

from tilewise import contract

TILEWISE_CONTRACT = 1


@contract.hookimpl
def tilewise_model(checkpoint: "contract.Checkpoint") -> "contract.ModelSpec | None":
    kind, tower = checkpoint.config.get("model_type"), checkpoint.config.get("vision_config") or {}
    # Pixtral-12B calls itself LLaVA in transformers' layout.
    named = kind == "mistral3" or (kind == "llava" and tower.get("model_type") == "pixtral")
    if not named and not checkpoint.json("params.json").get("vision_encoder"):
        return None
    from tilewise_pixtral.model import model_spec

    return model_spec(checkpoint)
