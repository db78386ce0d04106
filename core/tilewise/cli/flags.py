"""Flags from the fields of a pydantic model, so that an option is declared once."""

import argparse
import json
from typing import Any, get_args, get_origin

from pydantic import BaseModel


def add_flags(parser: argparse.ArgumentParser, model: type[BaseModel], title: str) -> None:
    """Values stay text for the model to parse, and a flag that is not given leaves the model's default."""
    group = parser.add_argument_group(title)
    for name, field in model.model_fields.items():
        kinds = {get_origin(kind) or kind for kind in (field.annotation, *get_args(field.annotation))}
        settings: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper()}
        if dict in kinds:
            settings["type"] = _mapping
        elif list in kinds:
            settings |= {"nargs": "+", "action": "extend"}
        elif bool in kinds:
            settings = {"action": argparse.BooleanOptionalAction}
        default = f" Default: {field.default}." if field.default and not field.is_required() else ""
        text = f"{field.description}{default}".replace("%", "%%")
        group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=text, **settings)


def given(arguments: argparse.Namespace, model: type[BaseModel]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in model.model_fields}


def _mapping(text: str) -> dict[str, Any]:
    try:
        return json.loads(text) if text.lstrip().startswith("{") else dict(pair.split("=") for pair in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a JSON object nor name=value,name=value") from None
