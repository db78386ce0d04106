"""The implementation that a plugin must agree with."""

import importlib.util
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers.models.auto import processing_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

from tilewise.contract import Checkpoint, CheckpointError, HFProcessor, Size
from tilewise.testing.cases import Case
from tilewise.testing.pristine import pristine

_LONGEST, _THINNEST = 8192, 256
_PROCESSORS: Mapping[str, str] = vars(processing_auto)["PROCESSOR_MAPPING_NAMES"]  # by model type


class ReferenceFailed(Exception):
    """The reference cannot serve this input, so no parity is owed on it."""


@dataclass(frozen=True, eq=False)
class Prepared:
    tokens: Sequence[int]
    tiles: Sequence[Tensor]  # uint8 [height, width, 3] each, of all images in order
    inputs: Any = None  # whatever `Reference.logprobs` needs


class Reference(Protocol):
    """Both methods raise `ReferenceFailed` where the implementation behind them fails."""

    @property
    def placeholder(self) -> str:
        """The text that stands for an image in the reference's prompts."""

    def prepare(self, text: str, images: Sequence[Image.Image], options: Mapping[str, Any]) -> Prepared:
        """`options` are the plugin's `mm_processor_kwargs`."""

    def logprobs(self, prepared: Prepared, answer: Sequence[int], dtype: torch.dtype) -> Tensor:
        """float32 `[len(answer), vocabulary]`: row i is given the prompt and `answer[:i]`. `dtype` is the model's."""


def prepare(reference: Reference, case: Case) -> Prepared:
    for size in case.sizes:
        _expect_bearable(size)
    return reference.prepare(case.text(reference.placeholder), case.images(), case.options)


class TransformersReference:
    """transformers' own processor, with the Pillow back end, and its own model. Each loads when first needed.

    `settings` go to the processor's constructor, for a checkpoint that lacks them.
    """

    def __init__(self, model: str | Path | Checkpoint, **settings: Any) -> None:
        self.checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.open(model)
        self._settings = settings
        self._models: dict[torch.dtype, Any] = {}

    def processor_kwargs(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Override this where transformers has other names for the plugin's options."""
        settings = dict(options)
        # Versions of transformers ignore one of these alone, or warn that they will. All of them take `size`.
        old_names = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
        if edges := {edge: settings.pop(name) for name, edge in old_names.items() if name in settings}:
            settings["size"] = dict(self.processor.image_processor.size) | settings.get("size", {}) | edges
        return settings

    def split_pixels(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        """The normalised tiles, `[3, height, width]` each."""
        if "image_grid_thw" in inputs:
            return list(_unflattened(inputs["pixel_values"], inputs["image_grid_thw"], self.processor.image_processor))
        return list(_unpadded(inputs["pixel_values"]))

    @property
    def placeholder(self) -> str:
        """Where the config names tokens to put around an image, the processor leaves that to the prompt."""
        ids = [self.checkpoint.config.get(f"vision_{end}_token_id") for end in ("start", "end")]
        start, end = ("", "") if None in ids else self.processor.tokenizer.convert_ids_to_tokens(ids)
        return f"{start}{self.processor.image_token}{end}"

    @cached_property
    def processor(self) -> Any:
        checkpoint = self.checkpoint
        kind = _for_images(_processor_name(checkpoint))
        accepted = inspect.signature(kind.__init__).parameters
        saved = {name: value for name, value in checkpoint.json("processor_config.json").items() if name in accepted}
        parts = {"image_processor": checkpoint.load_image_processor(), "tokenizer": checkpoint.load_tokenizer()}
        try:
            return kind(**saved | dict.fromkeys(kind.get_attributes()) | parts | self._settings)
        except (AttributeError, ImportError, TypeError) as error:
            raise CheckpointError(f"the reference's {kind.__name__} does not load: {error}") from error

    def prepare(self, text: str, images: Sequence[Image.Image], options: Mapping[str, Any]) -> Prepared:
        processor, settings = self.processor, self.processor_kwargs(options)
        with _may_fail():
            inputs = processor(text=[text], images=[list(images)], return_tensors="pt", **settings)
        scale, shift = HFProcessor(processor.image_processor, processor.tokenizer).normalization()
        tiles = [(tile - shift[:, None, None]).div_(scale[:, None, None]) for tile in self.split_pixels(inputs)]
        pixels = [tile.round_().to(torch.uint8).permute(1, 2, 0) for tile in tiles]
        return Prepared(inputs["input_ids"][0].tolist(), pixels, inputs)

    def logprobs(self, prepared: Prepared, answer: Sequence[int], dtype: torch.dtype) -> Tensor:
        if dtype not in self._models:
            self.checkpoint.weight_files()
            loader = transformers.AutoModelForImageTextToText
            self._models[dtype] = loader.from_pretrained(self.checkpoint.folder, dtype=dtype, trust_remote_code=False)
        inputs = {name: _cast(value, dtype) for name, value in prepared.inputs.items() if name != "attention_mask"}
        forced = torch.tensor([answer[:-1]], dtype=torch.int64)
        for name in inputs:
            if name == "input_ids" or name.endswith("token_type_ids"):
                inputs[name] = torch.cat([inputs[name], forced * (name == "input_ids")], dim=1)
        with _may_fail(), torch.inference_mode():
            logits = self._models[dtype](**inputs, use_cache=False, logits_to_keep=len(answer)).logits
        return logits[0, -len(answer) :].float().log_softmax(-1)

    def prompt_tokens(self, case: Case) -> list[int]:
        """Those of `prepare`, several times sooner: the images are blank, and their values are left alone."""
        for size in case.sizes:
            _expect_bearable(size)
        text, images = case.text(self.placeholder), [Image.new("RGB", size) for size in case.sizes]
        processor, settings = self.processor, self.processor_kwargs(case.options)
        settings |= {"resample": Image.Resampling.NEAREST, "do_rescale": False, "do_normalize": False}
        with _may_fail():
            return list(map(int, processor(text=[text], images=[images], **settings)["input_ids"][0]))

    def estimate(self, size: Size, options: Mapping[str, Any]) -> int | None:
        """The processor's forecast of an image's tokens or of its rows, which does not always agree with its work."""
        processor, settings = self.processor, self.processor_kwargs(options)
        # transformers 5.17 writes the settings into its class's defaults, where every later call would find them.
        module = getattr(getattr(processor, "_get_num_multimodal_tokens", None), "__globals__", {})
        kinds = [kind for kind in module.values() if isinstance(kind, type)]
        defaults = {kind: deepcopy(vars(kind)["_defaults"]) for kind in kinds if "_defaults" in vars(kind)}
        try:
            return int(
                processor._get_num_multimodal_tokens([[size.height, size.width]], **settings).num_image_tokens[0]
            )
        except Exception:
            return None
        finally:
            for kind, saved in defaults.items():
                kind._defaults = saved  # type: ignore[attr-defined]


def _expect_bearable(size: Size) -> None:
    """References enlarge the short side or pad to a square, which takes gigabytes for a long image."""
    if max(size) > min(_LONGEST, _THINNEST * min(size)):
        raise ReferenceFailed(f"a side over {_LONGEST} pixels or {_THINNEST} times the other, which is not tried")


@contextmanager
def _may_fail() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ReferenceFailed(f"{type(error).__name__}: {error}") from error


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def _unpadded(pixels: Any) -> Iterator[Tensor]:
    """transformers pads after it normalises, so padding is exactly 0: whole tiles, or below and right of a tile."""
    if not isinstance(pixels, Tensor) or pixels.ndim > 3:
        for part in pixels:
            yield from _unpadded(part)
    elif pixels[:, -1, -1].any():
        yield pixels
    elif (filled := pixels.any(0)).any():
        height, width = (int(filled.any(axis).nonzero().max()) + 1 for axis in (1, 0))
        yield pixels[:, :height, :width]


def _unflattened(patches: Tensor, grids: Tensor, settings: Any) -> Iterator[Tensor]:
    """Patches come one merged square after another, and each repeats its pixels for every frame."""
    merge, side = settings.merge_size, settings.patch_size
    for own, (_, rows, columns) in zip(patches.split(grids.prod(1).tolist()), grids.tolist(), strict=True):
        frame = own.view(rows // merge, columns // merge, merge, merge, 3, -1, side, side).select(5, 0)
        yield frame.permute(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * side, columns * side)


def _processor_name(checkpoint: Checkpoint) -> str:
    files = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")
    named = (checkpoint.json(file).get("processor_class") for file in files)
    return next(filter(None, named), None) or _PROCESSORS[checkpoint.config["model_type"]]


def _for_images(name: str) -> Any:
    """A subclass of the processor that does without a video processor, since those need torchvision."""

    def check_argument_for_proper_class(self: Any, attribute: str, argument: object) -> object:
        return None if argument is None else original.check_argument_for_proper_class(self, attribute, argument)

    kinds = (model_type_to_module_name(kind) for kind, known in _PROCESSORS.items() if known == name)
    paths = (f"transformers.models.{kind}.processing_{kind}" for kind in kinds)
    if (path := next(filter(importlib.util.find_spec, paths), None)) is None:
        raise CheckpointError(f"transformers has no {name} to serve as the reference; give another, or none")
    original = getattr(pristine(path), name)
    return type(name, (original,), {"check_argument_for_proper_class": check_argument_for_proper_class})
