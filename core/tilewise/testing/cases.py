"""The prompts that the laws are tried on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from tilewise.contract import Size


class Case:
    """The sizes of one prompt's images, as (width, height), and its `mm_processor_kwargs`."""

    def __init__(self, *sizes: Sequence[int], options: Mapping[str, Any] | None = None) -> None:
        self.sizes = tuple(Size(*size) for size in sizes)
        self.options = dict(options or {})

    def __repr__(self) -> str:
        sizes = ", ".join(f"{width}x{height}" for width, height in self.sizes)
        return f"{sizes} with {self.options}" if self.options else sizes

    def with_sizes(self, sizes: Sequence[Sequence[int]]) -> "Case":
        return Case(*sizes, options=self.options)

    def parts(self) -> Iterator["Case"]:
        """This case without each of its images in turn, if any would be left."""
        for index in reversed(range(len(self.sizes)) if len(self.sizes) > 1 else ()):
            yield self.with_sizes(self.sizes[:index] + self.sizes[index + 1 :])

    def images(self) -> list[Image.Image]:
        return [picture(size, seed) for seed, size in enumerate(self.sizes)]

    def text(self, placeholder: str) -> str:
        # A tokenizer joins white space to its neighbours, so letters touch the placeholders.
        return "Look at" + "and".join([placeholder] * len(self.sizes)) + "What is this?"


def picture(size: Sequence[int], seed: int = 0) -> Image.Image:
    """Blocks of colour under noise. The blocks outlast any shrinking, and the noise shows any change of resampling."""
    width, height = size
    random = np.random.default_rng([width, height, seed])
    blocks = Image.fromarray(random.integers(0, 192, (7, 9, 3), np.uint8))
    noise = np.frombuffer(random.bytes(width * height * 3), np.uint8).reshape(height, width, 3) >> 2
    return Image.fromarray(np.asarray(blocks.resize((width, height), Image.Resampling.NEAREST)) + noise)
