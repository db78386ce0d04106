"""Refusing, by name, a checkpoint's settings that would not be honoured."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from tilewise.contract.errors import CheckpointError
from tilewise.validation import explained


def require(setting: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise CheckpointError(f"{setting} is {value!r}, but must be {' or '.join(map(repr, supported))}")


def feature_depth(setting: str, layer: object, layers: int) -> int:
    """How many of a tower's `layers` must run. `layer` indexes transformers' `hidden_states`, where 0 is the input."""
    if not isinstance(layer, int) or not -layers - 1 <= layer <= layers:
        raise CheckpointError(
            f"{setting} is {layer}, but the tower has {layers} layers, so it must be from {-layers - 1} to {layers}"
        )
    return layer % (layers + 1)


def validated[ModelT: BaseModel](model: type[ModelT], settings: Mapping[str, Any], source: str) -> ModelT:
    """For settings that transformers has no class for. `source` says where they are from."""
    with explained(model, source, CheckpointError):
        return model.model_validate(settings)
