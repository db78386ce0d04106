"""The kernels that most models need, whatever their sizes."""

import torch

from tilewise_kernels.llvm import dense, fixed, resample
from tilewise_kernels.llvm.strassen import StrassenTile


def compile_common(dtype: torch.dtype) -> None:
    """It runs no operation of torch's, so any thread may call it."""
    if dense.serves(dtype):
        plain = dense.tile_for(torch.bfloat16, dtype)  # as most checkpoints' weights are
        decoder = tower = plain
        if fixed.pays(dtype):
            fixed.round_weights()
            decoder, tower = (
                fixed.FixedTile if fixed.pays(dtype, many_rows=False) else plain,
                StrassenTile.for_rows(2**10),
            )
        for tile, activation in ((plain, None), (decoder, None), (tower, None), (tower, "gelu_pytorch_tanh")):
            dense.product(tile, dtype, activation)
    resample.across()
    resample.down()
