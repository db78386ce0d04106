"""How the decoder is divided among ranks. Nothing needs to divide evenly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Share:
    """The part of a weight that one rank holds."""

    dim: int  # 0 for outputs, 1 for inputs
    ranges: Sequence[range]  # one for each part of a fused layer


@dataclass(frozen=True)
class Rank:
    index: int = 0
    count: int = 1
    total: Callable[[Tensor], Tensor] = lambda x: x  # the sum over all ranks

    def split(self, length: int) -> range:
        """Cut at multiples of the largest quantization group that fits, so that groups stay whole."""
        unit = next((unit for unit in (128, 32) if length % unit == 0 and length >= unit * self.count), 1)
        return scaled(_even(length // unit, self.count, self.index), unit)

    def heads(self, heads: int, kv_heads: int) -> tuple[range, range]:
        """Its query heads and KV heads. Where KV heads are few, several ranks hold one and share its queries."""
        group = heads // kv_heads
        if self.count > heads:
            raise ValueError(f"tensor_parallel_size={self.count}, but the decoder has only {heads} attention heads")
        if self.count <= kv_heads:
            own = _even(kv_heads, self.count, self.index)
            return scaled(own, group), own
        kv_head = next(head for head in range(kv_heads) if self.index in _even(self.count, kv_heads, head))
        holders = _even(self.count, kv_heads, kv_head)
        own = _even(group, len(holders), self.index - holders.start)
        return range(kv_head * group + own.start, kv_head * group + own.stop), range(kv_head, kv_head + 1)

    def once(self, residual: Tensor) -> Tensor | None:
        """What must enter a sum over ranks only once."""
        return residual if self.index == 0 else None


ALONE = Rank()


def scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def _even(length: int, parts: int, index: int) -> range:
    size, extra = divmod(length, parts)
    return range(index * size + min(index, extra), (index + 1) * size + min(index + 1, extra))
