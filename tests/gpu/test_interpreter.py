import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from .targets import INTERPRETED, ON_GPU


@pytest.mark.skipif(ON_GPU or INTERPRETED or not find_spec("triton"), reason="is for a CPU with Triton")
def test_the_kernels_and_the_engine_pass_in_tritons_interpreter():
    """Triton chooses between compiling and interpreting as it is imported, so this takes a process of its own."""
    files = [Path(__file__).with_name(name) for name in ("test_kernels.py", "test_engine.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout


@pytest.mark.skipif(INTERPRETED, reason="is about the CPU path")
def test_the_cpu_path_does_not_import_triton():
    program = (
        "import sys, torch, tilewise_kernels as kernels;"
        "kernels.packed_attention(*torch.ones(3, 2, 1, 8), (0, 2)); sys.exit('triton' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
