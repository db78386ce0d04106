"""A checkpoint's tensors by name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tilewise.contract.errors import CheckpointError

_MOST_MAPPED = 2**24  # bytes of each file


class WeightFiles(Mapping[str, Tensor]):
    """Maps each weight from its file when asked. Only the pages that are used are read, and they do not stay."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._readers: dict[str, Callable[[], Tensor]] = {}
        for file in files:
            try:
                self._readers |= _readers(file)
            except (SafetensorError, UnpicklingError, RuntimeError, OSError) as error:
                raise CheckpointError(f"{file} does not load ({error}); if it is damaged, download it again") from error

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


class Recorded(Mapping[str, Tensor]):
    """Remembers which weights have not been read."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self._names = frozenset(weights)
        self.unread = set(weights)

    def __getitem__(self, name: str) -> Tensor:
        self.unread.discard(name)
        return self._weights[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


def _readers(file: Path) -> dict[str, Callable[[], Tensor]]:
    if file.suffix == ".bin":
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        return {name: partial(tensors.__getitem__, name) for name in tensors}
    mapped = _Mapped(file)
    return {name: partial(mapped.read, name) for name in mapped.opened.keys()}  # noqa: SIM118


class _Mapped:
    """Opening a file parses its whole header, so several tensors are read from one mapping.

    Its pages stay while it is open, and so do a reader's changes. So it serves few bytes, and no name twice.
    """

    def __init__(self, file: Path) -> None:
        self._file, self.opened = file, safe_open(file, "pt")
        self._given: dict[str, int] = {}  # bytes

    def read(self, name: str) -> Tensor:
        if name in self._given:
            self._reopen()
        tensor = self.opened.get_tensor(name)
        self._given[name] = tensor.nbytes
        if sum(self._given.values()) > _MOST_MAPPED:
            self._reopen()
        return tensor

    def _reopen(self) -> None:
        self.opened, self._given = safe_open(self._file, "pt"), {}
