"""The CPU path for long prefill chunks: one span and one KV head at a time, through oneDNN."""

from torch import Tensor

from tilewise_kernels import sigmoid_attention
from tilewise_kernels.paged.groups import Group, Span
from tilewise_kernels.paged.path import Attend, Path


class ByHead(Path):
    def groups(self, spans: list[Span]) -> list[Group]:
        return [Group([span], self.cache.block_size) for span in spans]

    def prepare(self, group: Group) -> Attend:
        slots = tuple(self._upload(indices[0]) for indices in group.slots(group.context))
        first, kv_heads = int(group.first_rows[0]), self.cache.kv_heads

        def attend(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            queries = q[first : first + group.length].unflatten(1, (kv_heads, -1))
            out = q.new_empty(queries.shape)
            for head in range(kv_heads):
                k, v = keys[:, :, head][slots].to(q.dtype), values[:, :, head][slots]
                sigmoid_attention.attend(queries[:, head], k, v, out[:, head], causal=True)
            return out.flatten(1, 2)

        return attend

    def prepared_bytes(self, length: int, context: int) -> int:
        return 16 * context
