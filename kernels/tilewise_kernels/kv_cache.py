"""The memory that holds keys and values."""

import torch
from torch import Tensor

from tilewise_kernels.dispatch import takes_triton


class KVCache:
    """Each layer's keys and values, as [blocks, block_size, kv_heads, head_dim] views.

    In memory, one head's part of a block is contiguous. On a CPU its keys are also transposed and float32, so that
    decoding can read them in place without rounding its scores.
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
        self.dtype, self.device, self.key_dtype = dtype, torch.device(device), _key_dtype(dtype, device)
        self.keys_transposed = _read_in_place(self.device)

        # The system gives a page when it is first written, and its overcommit heuristic judges each allocation alone.
        def allocate(order: tuple[int, ...], dtype: torch.dtype) -> list[Tensor]:
            shape = (blocks, block_size, kv_heads, head_dim)
            return [torch.empty_permuted(shape, order, dtype=dtype, device=device) for _ in range(layers)]

        self.keys = allocate((0, 2, 3, 1) if self.keys_transposed else (0, 2, 1, 3), self.key_dtype)
        self.values = allocate((0, 2, 1, 3), dtype)

    @staticmethod
    def block_bytes(
        layers: int,
        block_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
    ) -> int:
        """The memory of one block in all layers. No device needs more than a CPU."""
        return layers * block_size * kv_heads * head_dim * (_key_dtype(dtype, device).itemsize + dtype.itemsize)


def _key_dtype(dtype: torch.dtype, device: torch.device | str) -> torch.dtype:
    return torch.float32 if _read_in_place(torch.device(device)) else dtype


def _read_in_place(device: torch.device) -> bool:
    return device.type == "cpu" and not takes_triton(device)
