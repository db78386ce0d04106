"""Where the Triton path runs: on a GPU, or on the CPU in a process that has TRITON_INTERPRET=1."""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch

from tilewise_kernels.dispatch import INTERPRETED

ON_GPU = torch.cuda.is_available() and not INTERPRETED
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_GPU]  # the interpreter cannot multiply bfloat16

needs_triton_path = pytest.mark.skipif(not (ON_GPU or INTERPRETED), reason="test_interpreter.py runs it")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@contextmanager
def cpu_path():
    """Inside, the CPU's tensors take the CPU's path, even under the interpreter."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("tilewise") and "INTERPRETED" in vars(module):
                stack.enter_context(mock.patch.object(module, "INTERPRETED", False))
        yield
