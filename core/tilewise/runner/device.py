"""Choosing a device and a precision, and getting numbers there."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewise_kernels as kernels

_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError(f"device='cuda', but torch {torch.__version__} finds no GPU")
    return torch.device("cuda", torch.cuda.current_device())


def choose_dtype(name: object, device: torch.device) -> torch.dtype:
    if name == "auto":
        if device.type == "cuda":
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        return torch.bfloat16 if kernels.has_fast_bfloat16() else torch.float32
    dtype = _DTYPES.get(str(name).removeprefix("torch."))
    if dtype is None:
        raise ValueError(f"dtype={name!r} is not one of auto, {', '.join(_DTYPES)}")
    return dtype


@contextmanager
def compiling_ahead(device_name: str, dtype_name: object) -> Iterator[None]:
    """Imports keep one core busy for a second or two. Meanwhile another compiles a CPU's kernels."""
    with ThreadPoolExecutor(1, "tilewise-compiler") as thread:
        if (device := choose_device(device_name)).type == "cpu":
            thread.submit(kernels.compile_common, choose_dtype(dtype_name, device))  # a fault recurs at first use
        yield


def make_current(device: torch.device) -> None:
    """Triton launches on the calling thread's current GPU, whatever holds the tensors, and a new thread's is GPU 0."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def any_shape_attention(device: torch.device) -> AbstractContextManager[Any]:
    """Keeps SDPA from cuDNN, which torch prefers on an H100 and which builds a plan for every new shape."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A host tensor, an array or nested lists, on the device. From pinned memory the copy waits for nothing."""
    host = (values if isinstance(values, Tensor) else torch.from_numpy(np.asarray(values))).to(dtype)
    return host if device.type == "cpu" else kernels.upload(host, device)
