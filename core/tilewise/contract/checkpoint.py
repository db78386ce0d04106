"""A checkpoint's files. Code in a checkpoint is never downloaded or run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub.errors import HFValidationError
from tqdm import tqdm

from tilewise.contract.errors import CheckpointError

_METADATA = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHTS = ("model.safetensors", "consolidated.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path
    tokenizer_folder: Path
    download_dir: str | Path | None = None  # in place of the hub's cache

    @staticmethod
    def open(
        name: str | Path,
        *,
        revision: str | None = None,
        tokenizer: str | Path | None = None,
        download_dir: str | Path | None = None,
    ) -> "Checkpoint":
        """Opens a folder or a hub model. Weights are not downloaded until they are asked for."""
        folder = _folder(str(name), revision, _METADATA, download_dir)
        own = tokenizer is None or str(tokenizer) == str(name)
        tokenizer_folder = folder if own else _folder(str(tokenizer), None, _METADATA, download_dir)
        return Checkpoint(str(name), folder, tokenizer_folder, download_dir)

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.json("config.json")

    def json(self, file: str) -> dict[str, Any]:
        """The content of a JSON file, or nothing if the checkpoint lacks it."""
        return _json(self.folder / file)

    def tokenizer_json(self, file: str) -> dict[str, Any]:
        return _json(self.tokenizer_folder / file)

    def image_settings(self) -> dict[str, Any]:
        """What transformers would build the image processor from, or nothing."""
        return self.json("processor_config.json").get("image_processor") or self.json("preprocessor_config.json")

    def load_config(self) -> Any:
        """The config with transformers' defaults filled in, for an architecture that transformers has."""
        return self._load(transformers.AutoConfig, self.folder, "config")

    def load_tokenizer(self, kind: Any = None, **settings: Any) -> Any:
        """`kind` is the transformers class to use where the checkpoint names one of its own."""
        config = self.tokenizer_json("config.json")
        if kind is None and "model_type" in config and config["model_type"] not in transformers.CONFIG_MAPPING:
            # AutoTokenizer would fall back on the same config, with a warning that the model may not work.
            settings["config"] = transformers.PreTrainedConfig.from_dict(config)
        return self._load(kind or transformers.AutoTokenizer, self.tokenizer_folder, "tokenizer", **settings)

    def load_image_processor(self, kind: Any = None) -> Any:
        """`kind` is the Pillow image processor to use, whichever the checkpoint names."""
        # Without torchvision, some versions export only a stand-in under this name at the top level.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        loader, backend = (kind, {}) if kind else (AutoImageProcessor, {"backend": "pil"})
        load = partial(self._load, loader, self.folder, "image processor", **backend)
        saved = self.image_settings()
        if not saved.get("size") and saved.keys() & {"min_pixels", "max_pixels"}:
            # Given no size, transformers 5.17 writes these into the default that its class shares.
            return load(size=dict(load(min_pixels=None, max_pixels=None).size))
        return load()

    def chat_template(self) -> str | None:
        """The processor's template. The tokenizer may have another, which often knows nothing of images."""
        path = self.folder / "chat_template.jinja"
        if path.is_file():
            return path.read_text(encoding="utf-8-sig")
        files = ("chat_template.json", "processor_config.json")
        return next(filter(None, (self.json(file).get("chat_template") for file in files)), None)

    def weight_files(self, names: Sequence[str] = ()) -> list[Path]:
        """The first of these that the checkpoint has, whole or in shards. By default, the model's own weights."""
        names = names or [*_WEIGHTS, *self._autogptq_weights()]
        lacking = [f"has none of {', '.join(names)}"]
        for name in names:
            shards = sorted(set(self.json(f"{name}.index.json").get("weight_map", {}).values()))
            files = shards or [name]
            missing = [file for file in files if not (self.folder / file).is_file()]
            if missing:
                # A snapshot's folder is named after its commit.
                _folder(self.name, self.folder.name, missing, self.download_dir)
                missing = [file for file in missing if not (self.folder / file).is_file()]
            if not missing:
                return [self.folder / file for file in files]
            if shards:
                lacking.append(f"lacks {', '.join(missing)}, which {name}.index.json lists")
        raise CheckpointError(f"{self.name} {lacking[-1]}")

    def _autogptq_weights(self) -> list[str]:
        if not (settings := self.json("quantize_config.json")):
            return []
        usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size', -1)}g"
        stems = dict.fromkeys(filter(None, [settings.get("model_file_base_name"), usual]))
        return [f"{stem}.{suffix}" for stem in stems for suffix in ("safetensors", "bin")]

    def _load(self, loader: Any, folder: Path, what: str, **settings: Any) -> Any:
        try:
            return loader.from_pretrained(folder, trust_remote_code=False, **settings)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"the {what} of {self.name} does not load: {error}") from error


class _Silent(tqdm):  # type: ignore[type-arg]
    """No progress bar for the small files that are checked at every start."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        settings["disable"] = True
        super().__init__(*arguments, **settings)


def _json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error


def _folder(name: str, revision: str | None, patterns: list[str], cache: str | Path | None) -> Path:
    if (path := Path(name).expanduser()).is_dir():
        return path
    try:
        bar: Any = _Silent if patterns is _METADATA else None
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, cache_dir=cache, tqdm_class=bar
            )
        )
    except (OSError, HFValidationError) as error:
        raise CheckpointError(f"{name} is neither a folder nor a hub model within reach: {error}") from error
