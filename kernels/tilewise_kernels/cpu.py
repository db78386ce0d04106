"""What this processor can do."""

import torch


def has_fast_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 natively. Emulation is slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
