"""The kernels that most models need, whatever their sizes."""

import torch

from tilewise_kernels.llvm import dense, fixed, resample
from tilewise_kernels.llvm.strassen import StrassenTile


def compile_common(dtype: torch.dtype) -> None:
    """It runs no operation of torch's, so any thread may call it."""
    if dense.serves(dtype):
        plain = dense.tile_for(torch.bfloat16, dtype)  # as most checkpoints' weights are
        decoder = fixed.FixedTile if fixed.pays(dtype, many_rows=False) else plain
        tower = StrassenTile.for_share(rows=512, inputs=1024, outputs=1024) if fixed.pays(dtype) else plain
        if fixed.pays(dtype):
            fixed.round_weights()
        for tile, activation in ((plain, None), (decoder, None), (tower, None), (tower, "gelu_pytorch_tanh")):
            dense.product(tile, dtype, activation)
    resample.across()
    resample.down()
