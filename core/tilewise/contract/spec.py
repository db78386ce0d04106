"""What a plugin hands over when it claims a checkpoint."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any, Generic

from torch import Tensor, nn

from tilewise.contract.errors import CheckpointError
from tilewise.contract.jagged import Jagged, Tiles
from tilewise.contract.processor import MultiModalProcessor, PlanT


class VisionModel(nn.Module, ABC, Generic[PlanT]):
    """From tiles to the rows that the decoder reads.

    It is built on the meta device and filled by the loader, so it keeps no computed buffers and names no device.
    """

    @abstractmethod
    def encode(self, tiles: Tiles) -> Jagged:
        """Each tile's features. No tile sees another."""

    def arrange(self, features: Jagged, plan: PlanT) -> Tensor:  # [plan.rows, DecoderConfig.row_width]
        """One image's rows, from the features of its tiles."""
        return features.values

    def project(self, features: Tensor) -> Tensor:  # [rows, ModelSpec.feature_width] -> [rows, decoder width]
        """Needed only by a family that takes the tower's features in place of an image."""
        raise NotImplementedError


@dataclass(frozen=True)
class DecoderConfig:
    """The settings of the core's one decoder, which is Llama with options."""

    hf: Any  # a transformers config with Llama's field names
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied: bool = False  # the embedding serves as the output layer if the checkpoint has none
    rope_axes: tuple[int, ...] = ()  # for positions with several axes: the axis that each RoPE frequency turns with
    early_layers: int = 0  # an image's rows hold this many more blocks of columns, added after the first layers

    def __post_init__(self) -> None:
        if len(self.rope_axes) > 1 and len(self.rope_axes) != (count := self.head_dim // 2):
            raise CheckpointError(f"rope_axes has {len(self.rope_axes)} entries, but RoPE has {count} frequencies")

    @staticmethod
    def from_hf(config: Any, *, tied: bool = False) -> "DecoderConfig":
        """From a transformers text config. `tied` is the setting of the config around it."""
        known = ("llama", "mistral", "phi3", "qwen2", "qwen3")
        if config.model_type not in known:
            raise CheckpointError(f"the decoder is a {config.model_type!r}, but Tilewise runs {', '.join(known)}")
        bias = config.model_type in ("llama", "qwen3") and config.attention_bias
        return DecoderConfig(
            config,
            qkv_bias=bias or config.model_type == "qwen2",
            output_bias=bias,
            mlp_bias=config.model_type == "llama" and config.mlp_bias,
            qk_norm=config.model_type == "qwen3",
            tied=tied or config.tie_word_embeddings,
        )

    @property
    def width(self) -> int:
        return self.hf.hidden_size

    @property
    def row_width(self) -> int:
        return self.width * (1 + self.early_layers)

    @property
    def position_axes(self) -> int:
        return 1 + max(self.rope_axes, default=0)

    @property
    def layers(self) -> int:
        return self.hf.num_hidden_layers

    @property
    def heads(self) -> int:
        return self.hf.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.hf.num_key_value_heads or self.heads

    @property
    def head_dim(self) -> int:
        return getattr(self.hf, "head_dim", None) or self.width // self.heads

    @property
    def vocabulary(self) -> int:
        return self.hf.vocab_size

    @property
    def max_context(self) -> int:
        """Within a sliding window, attention is full attention, so the window is a limit and needs no mask."""
        rope, context = self.hf.rope_parameters, self.hf.max_position_embeddings
        if rope["rope_type"] == "yarn" and rope.get("factor"):
            context = max(context, int(rope["original_max_position_embeddings"] * rope["factor"]))
        return min(context, getattr(self.hf, "sliding_window", None) or context)

    @property
    def default_context(self) -> int:
        """LongRoPE has other frequencies for long contexts, which would change the answers to short prompts."""
        rope = self.hf.rope_parameters
        if rope["rope_type"] == "longrope":
            return min(self.max_context, rope["original_max_position_embeddings"])
        return self.max_context


@dataclass(frozen=True)
class WeightMap:
    """Where each of our parameters is in a checkpoint. Ours start with `decoder.` or `vision.`."""

    renames: Mapping[str, str]  # regular expression -> replacement, applied in turn to our name to give theirs
    unused: Sequence[str] = ()  # regular expressions for the weights of theirs that inference does not need
    read: Callable[[Mapping[str, Tensor], str], Tensor] = getitem  # gives their weight of that name in our layout

    def source(self, name: str) -> str:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name


@dataclass(frozen=True)
class ModelSpec:
    processor: MultiModalProcessor[Any, Any]
    vision: Callable[[], VisionModel[Any]]
    decoder: DecoderConfig
    weights: Callable[[Collection[str]], WeightMap]  # from the checkpoint's weight names, which tell its layout
    chat_template: str | None = None  # replaces the checkpoint's; give it where that is absent or wrong
    stop_tokens: Sequence[str] = ()  # beside the tokenizer's and the generation config's
    feature_width: int | None = None  # of the features that `VisionModel.project` takes
