"""What the ways of attending over the cache have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewise_kernels.kv_cache import KVCache
from tilewise_kernels.paged.groups import Group, Indices, Span, group_spans
from tilewise_kernels.transfer import upload

# From a batch's queries and a layer's keys and values to the results of one group's rows.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Path(ABC):
    cache: KVCache
    query_heads: int
    workspace: int  # the bytes that one group may use

    @abstractmethod
    def groups(self, spans: list[Span]) -> list[Group]:
        """Share out the tokens of `spans` among groups that fit the workspace."""

    @abstractmethod
    def prepare(self, group: Group) -> Attend:
        """Do the part of a group's work that is the same in every layer."""

    @abstractmethod
    def prepared_bytes(self, length: int, context: int) -> int:
        """What `prepare` holds on to, for each span of a group."""

    def _group_by_cost(self, spans: Iterable[Span], cost: Callable[[int, int], int]) -> list[Group]:
        # Padding is worth as many bytes as the device gets through in the time that one more group's calls take.
        slack = 2**19 if self.cache.device.type == "cpu" else 2**26
        return [Group(members, self.cache.block_size) for members in group_spans(spans, cost, self.workspace, slack)]

    def _upload(self, indices: Indices) -> Tensor:
        return upload(torch.from_numpy(indices), self.cache.device)
