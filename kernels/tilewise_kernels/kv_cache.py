"""The memory that holds keys and values."""

import torch
from torch import Tensor


class KVCache:
    """Each layer's keys and values, as [blocks, block_size, kv_heads, head_dim] views.

    In memory, one head's part of a block is contiguous.
    """

    def __init__(
        self,
        layers: int,
        blocks: int,
        block_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        device: torch.device | str,
    ) -> None:
        self.blocks, self.block_size, self.kv_heads, self.head_dim = blocks, block_size, kv_heads, head_dim
        self.dtype, self.device = dtype, torch.device(device)

        # The system gives a page when it is first written, and its overcommit heuristic judges each allocation alone.
        def allocate() -> list[Tensor]:
            shape = (blocks, block_size, kv_heads, head_dim)
            return [torch.empty_permuted(shape, (0, 2, 1, 3), dtype=dtype, device=device) for _ in range(layers)]

        self.keys, self.values = allocate(), allocate()

    @staticmethod
    def block_bytes(layers: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> int:
        """The memory of one block in all layers."""
        return 2 * layers * block_size * kv_heads * head_dim * dtype.itemsize
