"""Which tensors take the Triton path, and which of its kernels can be trusted there."""

import importlib
import logging
import os
from collections.abc import Callable, Hashable
from typing import Any

import torch

logger = logging.getLogger(__name__)

# Triton's own switch. Its interpreter runs kernels on a CPU's tensors, which then take the path of a GPU's.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_verdicts: dict[Hashable, Callable[..., Any] | None] = {}


def takes_triton(device: torch.device) -> bool:
    return device.type == "cuda" or INTERPRETED


def kernel(name: str, device: torch.device, dtype: torch.dtype, *variant: Hashable) -> Callable[..., Any] | None:
    """The launcher of a Triton kernel, or None if it fails to compile or disagrees with the plain path.

    `variant` is whatever else selects the compiled code. Each is tried once, which waits for the device.
    """
    key = (name, device, dtype, variant)
    if key not in _verdicts:
        _verdicts[key] = None  # so the trial's first run takes the plain path
        try:
            launcher, trial = importlib.import_module("tilewise_kernels.gpu.trials").TRIALS[name]
            expected = trial(device, dtype, *variant)
            _verdicts[key] = launcher
            if not agree(trial(device, dtype, *variant), expected):
                raise ArithmeticError("its result differs from the plain path's")
        except BaseException as error:
            if isinstance(error, torch.OutOfMemoryError) or not isinstance(error, Exception):
                del _verdicts[key]  # no fault of the kernel's
                raise
            _verdicts[key] = None
            logger.warning("the Triton kernel %s%s is not used for %s: %r", name, list(variant), dtype, error)
    return _verdicts[key]


def agree(got: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether they differ by no more than rounding. NaN agrees with nothing."""
    error = (got.float() - expected.float()).norm()
    return bool(error <= _TOLERANCE[expected.dtype] * expected.float().norm())
