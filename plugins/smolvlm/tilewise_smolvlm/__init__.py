"""SmolVLM and Idefics3."""

from tilewise import contract

TILEWISE_CONTRACT = 1


@contract.hookimpl
def tilewise_model(checkpoint: "contract.Checkpoint") -> "contract.ModelSpec | None":
    if checkpoint.config.get("model_type") not in ("idefics3", "smolvlm"):
        return None
    from tilewise_smolvlm.model import model_spec

    return model_spec(checkpoint)
