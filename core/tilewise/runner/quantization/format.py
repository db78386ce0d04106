"""What the formats have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from tilewise.contract.errors import CheckpointError
from tilewise_kernels.quantized import QuantizedMatrix


class Format(ABC):
    """Names of tensors are relative to their layer."""

    marks: tuple[str, ...]  # a layer is quantized if it has one of these, whatever the config's lists say
    tensors: tuple[str, ...]  # the others that may belong to a quantized weight
    unused: tuple[str, ...] = ()  # wherever they are

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.check()

    @abstractmethod
    def check(self) -> None:
        """Refuses the settings that are not supported."""

    @abstractmethod
    def read(self, layer: Mapping[str, Tensor]) -> QuantizedMatrix: ...

    def require(self, name: str, value: object, supported: Collection[object]) -> None:
        if value not in supported:
            raise CheckpointError(
                f"the checkpoint is quantized by {self.settings['quant_method']} with {name}={value!r}, but Tilewise "
                f"supports {' or '.join(map(repr, supported))}; use another quantization of the model"
            )


def unpack(words: Tensor, bits: int) -> Tensor:  # int32 [rows, n] -> uint8 [rows, n * 32 / bits]
    """The lowest bits come first."""
    if words.dtype != torch.int32:
        raise ValueError(f"codes are packed in {words.dtype}, not in torch.int32")
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=2).flatten(1)


def runs(length: int, count: int, sizes: Iterable[int | None]) -> Tensor:  # [length]
    """Each position's group, among `count` in a row that have one of these sizes. -1 and None stand for the length."""
    for size in sizes:
        size = length if size is None or size < 1 else size
        if -(-length // size) == count:
            return torch.arange(length) // size
    raise ValueError(f"{count} groups of the config's size do not cover {length} weights")
