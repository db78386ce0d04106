"""InternVL2, 2.5 and 3."""

from tilewise import contract

TILEWISE_CONTRACT = 1


@contract.hookimpl
def tilewise_model(checkpoint: "contract.Checkpoint") -> "contract.ModelSpec | None":
    if checkpoint.config.get("model_type") not in ("internvl_chat", "internvl"):
        return None
    from tilewise_internvl.model import model_spec

    return model_spec(checkpoint)
