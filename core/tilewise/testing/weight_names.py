"""A checkpoint's weights by name alone, on the meta device."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from tilewise.contract import Checkpoint, CheckpointError, ModelSpec, WeightMap
from tilewise.layers import FusedLinear
from tilewise.plugins import registry
from tilewise.runner.weights import Model, load_weights, part_names
from tilewise.testing.verdicts import LawBroken

_META = torch.device("meta")


def check_weight_names(model: str | Path, names: Collection[str], *, tokenizer: str | Path | None = None) -> None:
    """Runs the real loader: each of `names` must be consumed, and each parameter filled. No weights are read."""
    __tracebackhide__ = True
    spec = registry().claim(Checkpoint.open(model, tokenizer=tokenizer))
    weights = spec.weights(names)
    shapes = {theirs: shape for _, theirs, shape in layout(spec, weights, names.__contains__)}

    def read(theirs: Mapping[str, Tensor], name: str) -> Tensor:
        # An index has no shapes, so the hook gets ours. If it needs theirs it fails, but by then it has named them.
        with suppress(RuntimeError, IndexError, ValueError):
            weights.read(theirs, name)
        return torch.empty(shapes[name], device=_META)

    given = {name: torch.empty(shapes.get(name, ()), device=_META) for name in names}
    by_name = replace(spec, weights=lambda _: replace(weights, read=read))
    try:
        load_weights(Model(spec, spec.decoder.default_context), by_name, given, torch.float32, _META)
    except CheckpointError as error:
        raise LawBroken(str(error)) from error


def transformers_weight_names(model: str | Path) -> list[str]:
    """The names that transformers saves for this config, for a checkpoint whose published index is not at hand."""
    with _META:
        built = transformers.AutoModelForImageTextToText.from_config(Checkpoint.open(model).load_config())
    return list(revert_weight_conversion(built, dict(built.named_parameters())))


def layout(
    spec: ModelSpec, weights: WeightMap, is_whole: Callable[[str], bool]
) -> Iterator[tuple[str, str, torch.Size]]:
    """Our name, their name and our shape. `is_whole` tells from their name whether a fused layer is stored whole."""
    for prefix, module in Model(spec, spec.decoder.default_context).named_modules():
        for kind, parameter in module.named_parameters(recurse=False):
            name = f"{prefix}.{kind}"
            rows = part_names(module, name) if isinstance(module, FusedLinear) else {}
            parts = {part: torch.Size([size, *parameter.shape[1:]]) for part, size in rows.items()}
            if not parts or is_whole(weights.source(name)):
                parts = {name: parameter.shape}
            yield from ((ours, weights.source(ours), shape) for ours, shape in parts.items())
