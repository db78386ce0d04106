"""Refusing, by name, a checkpoint's settings that would not be honoured."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from tilewise.contract.errors import CheckpointError
from tilewise.validation import explained

ModelT = TypeVar("ModelT", bound=BaseModel)


def require(setting: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise CheckpointError(f"{setting} is {value!r}, but must be {' or '.join(map(repr, supported))}")


def validated(model: type[ModelT], settings: Mapping[str, Any], source: str) -> ModelT:
    """For settings that transformers has no class for. `source` says where they are from."""
    with explained(model, source, CheckpointError):
        return model.model_validate(settings)
