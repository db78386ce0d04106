"""MiniCPM-Llama3-V 2.5 and MiniCPM-V 2.6."""

from tilewise import contract

TILEWISE_CONTRACT = 1


@contract.hookimpl
def tilewise_model(checkpoint: "contract.Checkpoint") -> "contract.ModelSpec | None":
    # The rest of the family is taken too, to be refused by name.
    if not str(checkpoint.config.get("model_type")).startswith(("minicpmv", "minicpmo")):
        return None
    from tilewise_minicpmv.model import model_spec

    return model_spec(checkpoint)
