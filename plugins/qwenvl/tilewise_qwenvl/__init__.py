"""Qwen2-VL, Qwen2.5-VL and dense Qwen3-VL."""

from tilewise import contract

TILEWISE_CONTRACT = 1


@contract.hookimpl
def tilewise_model(checkpoint: "contract.Checkpoint") -> "contract.ModelSpec | None":
    kind = checkpoint.config.get("model_type")
    if kind == "qwen3_vl_moe":
        raise contract.CheckpointError(f"{kind} is a mixture of experts, but only dense Qwen3-VL is supported")
    if kind not in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl"):
        return None
    from tilewise_qwenvl.model import model_spec

    return model_spec(checkpoint)
