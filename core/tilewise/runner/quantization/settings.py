"""Whether a checkpoint is quantized, and how."""

from typing import Any

from tilewise.contract.checkpoint import Checkpoint

_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # from before configs held the settings
_ALIASES = {"marlin": "gptq", "gptq_marlin": "gptq", "awq_marlin": "awq", "compressed_tensors": "compressed-tensors"}


def quantization_settings(checkpoint: Checkpoint, asked: str | None) -> dict[str, Any]:
    """They always name their `quant_method`, and are empty for a checkpoint that is not quantized."""
    settings = _find(checkpoint)
    own = settings.get("quant_method")
    if asked is None or _ALIASES.get(asked.lower(), asked.lower()) == own or (asked == "int8" and not own):
        return settings
    if own:
        raise ValueError(f"quantization={asked!r}, but {checkpoint.name} is quantized by {own}; leave the option out")
    raise ValueError(
        f"quantization={asked!r}, but {checkpoint.name} is not quantized, and only 'int8' is applied on loading; "
        "use that, or a quantized checkpoint"
    )


def _find(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config or checkpoint.json("params.json")
    for section in (config, config.get("text_config") or {}, config.get("llm_config") or {}):
        for key in ("quantization_config", "compression_config", "quantization"):
            if settings := section.get(key):
                return _named(settings, "bitsandbytes" if "load_in_4bit" in settings else str(settings))
    for file, method in _SIDE_FILES.items():
        if settings := checkpoint.json(file):
            return _named(settings, method)
    return {}


def _named(settings: Any, default: str) -> dict[str, Any]:
    settings = settings if isinstance(settings, dict) else {}
    return settings | {"quant_method": str(settings.get("quant_method") or default).lower()}
