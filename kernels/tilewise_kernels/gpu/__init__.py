"""The Triton kernels and their launchers. Only `dispatch` imports this package, and only for a GPU's tensors.

Whatever varies from step to step is in the grid, in memory or marked `do_not_specialize`, so a model compiles each
kernel once. Offsets that grow with the batch or the cache are 64-bit.
"""

OPTIONS = {"enable_fp_fusion": True}  # of every launch. Triton 3.9 warns that this will no longer be the default.
