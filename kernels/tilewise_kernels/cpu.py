"""What this processor can do."""

from functools import cache

import torch


def has_fast_bfloat16() -> bool:
    """Whether it beats float32: the processor multiplies it, or the kernels for AVX2 do, in integers."""
    capabilities = torch.cpu.get_capabilities()
    native = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return native or bool(capabilities.get("avx2") and not capabilities.get("avx512_f"))


@cache
def has_amx() -> bool:
    """Whether the processor has Intel's matrix units, for which torch's own bfloat16 attention is tuned."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def is_zen() -> bool:
    """Only AMD's processors have SSE4a."""
    return bool(torch.cpu.get_capabilities().get("sse4a"))


def is_x86() -> bool:
    return torch.cpu.get_capabilities()["architecture"] == "x86_64"
