"""Where top-k and top-p sampling cut a distribution off."""

import numpy as np
import torch
from torch import Tensor

from tilewise_kernels.dispatch import INTERPRETED, kernel


def cutoff(weights: Tensor, floor: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The least weight that each row keeps after `floor`, `top_k` and `top_p`, in that order. Ties are all kept.

    `weights` is float32 [rows, vocabulary], with 1 as each row's greatest. The others and the result are [rows, 1];
    `top_k` is int64, from 1 to the vocabulary.
    """
    if (weights.is_cuda or INTERPRETED) and (
        fused := kernel("cutoff", weights.device, weights.dtype, weights.shape[1])
    ):
        return fused(weights, floor, top_k, top_p)
    vocabulary = weights.shape[1]
    # On a CPU, numpy's vectorised sort is many times faster than torch's, which also tracks indices.
    ordered = torch.from_numpy(np.sort(weights.numpy())) if weights.is_cpu else weights.sort().values
    floor = floor.maximum(ordered.gather(1, vocabulary - top_k))
    mass = ordered.where(ordered >= floor, 0).cumsum(-1)
    dropped = (mass <= (1 - top_p) * mass[:, -1:]).sum(-1, keepdim=True)
    return floor.maximum(ordered.gather(1, dropped.clamp(max=vocabulary - 1)))
