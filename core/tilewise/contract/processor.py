"""How a family turns an image into tiles and tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch
from PIL.Image import Image
from tokenizers import AddedToken
from torch import Tensor

from tilewise.contract.checkpoint import Checkpoint
from tilewise.contract.errors import CheckpointError, InputError
from tilewise.contract.geometry import Size
from tilewise.contract.plan import ImageEmbeddings, ImagePlan, OptionsT, Slot

PlanT = TypeVar("PlanT", bound=ImagePlan)


@dataclass(frozen=True)
class HFProcessor:
    """The two halves of a transformers processor. Their attributes differ by family, so they are untyped."""

    image_processor: Any  # with the Pillow back end; the core reads its rescaling and normalisation
    tokenizer: Any  # with the `tokenizers` back end

    def normalization(self) -> tuple[Tensor, Tensor]:  # float32 [3] each
        """The scale and shift that take a channel from 0..255 to the vision tower's range."""
        settings = self.image_processor
        rescale = settings.rescale_factor if settings.do_rescale else 1.0
        mean, std = (settings.image_mean, settings.image_std) if settings.do_normalize else (0.0, 1.0)
        mean, std = (torch.tensor(values, dtype=torch.float64).expand(3) for values in (mean, std))
        return (rescale / std).float(), (-mean / std).float()

    def mean_color(self) -> tuple[int, ...]:
        """The colour that normalisation takes to about zero."""
        return tuple(int(255 * mean) for mean in self.image_processor.image_mean)

    def make_ordinary(self, tokens: Iterable[str]) -> None:
        """For tags that users write and the model answers with. As special tokens they would be lost both ways."""
        added = self.tokenizer.get_added_vocab()
        plain = [AddedToken(token, normalized=False, special=False) for token in tokens if token in added]
        self.tokenizer.backend_tokenizer.add_tokens(plain)

    def token_id(self, token: str) -> int:
        token_id: int | None = self.tokenizer.backend_tokenizer.token_to_id(token)
        if token_id is None:
            raise CheckpointError(f"the tokenizer has no {token} token; pass the model's own as `tokenizer`")
        return token_id

    def encode(self, text: str) -> tuple[int, ...]:
        """Not through the back end, which truncates and pads as in its last call, even one before it was saved."""
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False))


class MultiModalProcessor(ABC, Generic[OptionsT, PlanT]):
    """Its methods are called from several threads at once. They raise `InputError` for what they cannot serve."""

    placeholder: str  # the text that stands for an image in a prompt
    patch_size: int
    options_type: type[OptionsT]
    low_detail: OptionsT | None = None  # for an image marked as such in a chat: about one tile, or 512 pixels a side

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.hf = self.hf_processor()

    def hf_processor(self) -> HFProcessor:
        """Loads the checkpoint's processor. Override it to mend those instances, but never a class or a module."""
        return HFProcessor(self.checkpoint.load_image_processor(), self.checkpoint.load_tokenizer())

    @abstractmethod
    def plan(self, size: Size, slot: Slot[OptionsT]) -> PlanT:
        """Arithmetic only: no pixel has been decoded yet."""

    @abstractmethod
    def tiles(self, image: Image, plan: PlanT) -> list[Tensor]:
        """Cuts an RGB image, which it leaves unchanged, into the plan's tiles: uint8 `[height, width, 3]` each.

        A family whose reference resizes without rounding gives float32 on the same scale.
        """

    def plan_embeddings(self, item: ImageEmbeddings, slot: Slot[OptionsT]) -> ImagePlan:
        """A plan with no tiles and `item.rows` rows. The core has checked the width and the values.

        By default it is the plan of the image, whose size must be given. Override it where the rows tell enough.
        """
        if item.size is None:
            raise InputError(f"the grid of these {item.rows} rows is unknown; give the image's size in image_sizes")
        return replace(self.plan(item.size, slot), tiles=())

    @abstractmethod
    def dummy_sizes(self, options: OptionsT) -> list[Size]:
        """The costliest images under these options: most tokens, most patches and largest tile."""
