"""Naming a PEFT adapter, and what can be checked of it without the model."""

import hashlib
import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from tilewise.contract.checkpoint import Checkpoint
from tilewise.contract.errors import CheckpointError, InputError

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# Any other setting that is on changes the arithmetic, in a way that is not followed here.
_UNDERSTOOD = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "modules_to_save", "bias", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class LoRARequest:
    """vLLM's arguments. Adapters are told apart by their files, so an id may be reused."""

    lora_name: str
    lora_int_id: int
    lora_path: str | Path  # a folder or a hub name


@dataclass(frozen=True)
class Adapter:
    name: str
    file: Path
    config: str  # the text of adapter_config.json
    key: bytes


def open_adapter(request: LoRARequest, max_rank: int) -> Adapter:
    if not isinstance(request, LoRARequest):
        raise InputError(f"lora_request is a LoRARequest, not {type(request).__name__}")
    subject = f"the adapter {request.lora_name!r}"
    try:
        folder = _open(str(request.lora_path), Path.cwd())
        config = folder.json("adapter_config.json")
        file = folder.weight_files(_FILES)[0] if config else None
    except CheckpointError as error:
        raise InputError(f"{subject}: {error}") from error
    if file is None or config.get("peft_type", "LORA") != "LORA":
        raise InputError(f"{subject}: {request.lora_path} has no adapter_config.json whose peft_type is LORA")
    if used := [name for name, value in config.items() if value and name not in _UNDERSTOOD]:
        raise InputError(f"{subject} uses {', '.join(used)}, which is not supported; merge it into the model")
    if (start := config.get("init_lora_weights", True)) not in _KEEPS_THE_BASE:
        raise InputError(
            f"{subject} was begun with init_lora_weights={start!r}, which changes the base weights; "
            "save it with PEFT's path_initial_model_for_weight_conversion"
        )
    if (rank := max([config["r"], *(config.get("rank_pattern") or {}).values()])) > max_rank:
        raise InputError(f"{subject} has rank {rank}, but the limit is {max_rank}; raise max_lora_rank")
    text, status = json.dumps(config), file.stat()
    identity = (str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, text)
    return Adapter(request.lora_name, file.absolute(), text, hashlib.sha256(ascii(identity).encode()).digest())


@lru_cache(maxsize=1024)
def _open(name: str, working_folder: Path) -> Checkpoint:
    """So that a hub adapter is not looked up for every request. What a name means depends on the folder."""
    return Checkpoint.open(name)
