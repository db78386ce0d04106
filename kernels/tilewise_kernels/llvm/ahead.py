"""The kernels that most models need, whatever their sizes."""

import torch

from tilewise_kernels.llvm import dense, fixed, resample


def compile_common(dtype: torch.dtype) -> None:
    """It runs no operation of torch's, so any thread may call it."""
    if dense.serves(dtype):
        plain = dense.tile_for(torch.bfloat16, dtype)  # as most checkpoints' weights are
        tower = fixed.FixedTile if fixed.pays(dtype) else plain
        if tower is fixed.FixedTile:
            fixed.round_weights()
        for tile, activation in ((plain, None), (tower, None), (tower, "gelu_pytorch_tanh")):
            dense.product(tile, dtype, activation)
    resample.across()
    resample.down()
