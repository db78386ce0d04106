"""From the host to a device, without waiting for the work that is queued there."""

import torch
from torch import Tensor


def upload(host: Tensor, device: torch.device, into: Tensor | None = None) -> Tensor:
    """`host` on the device, at the start of `into` if that is given.

    A copy from pageable memory would wait. torch keeps a pinned block from reuse until the copy from it is done.
    """
    if device.type == "cuda" and host.is_cpu:
        host = host.contiguous().pin_memory()
    if into is not None:
        return into[: len(host)].copy_(host, non_blocking=True)
    return host.to(device, non_blocking=True)
