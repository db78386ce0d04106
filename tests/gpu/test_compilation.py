"""The launchers, at real models' sizes, compile for an A100 and an H100. Nothing is launched."""

import re
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

import tilewise_kernels as kernels
from tilewise_kernels import work
from tilewise_kernels.quantized import FLOAT8, INT8, Coding
from tilewise_kernels.quantized.portable import Coded

from .targets import INTERPRETED, ON_GPU

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETED or ON_GPU, reason="stands in for a GPU")
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}


@pytest.fixture(params=SHARED_MEMORY)
def compiled(request, monkeypatch):
    """Collects the distinct programs that Triton's own launch path compiles."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    architecture, programs, run = request.param, defaultdict(set), jit.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )

    def compile_only(self, *args, grid, warmup, **kwargs):
        assert kwargs["enable_fp_fusion"]
        program = run(self, *args, grid=grid, warmup=True, **kwargs)
        assert program.asm["cubin"]
        assert program.metadata.shared <= SHARED_MEMORY[architecture]
        programs[program.name].add(program)

    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(jit.JITFunction, "run", compile_only)
    return programs


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def counts(programs):
    return {name: len(variants) for name, variants in programs.items()}


def test_attention_compiles_once_for_all_steps_and_uses_the_matrix_units(compiled, monkeypatch):
    from tilewise_kernels.gpu import attention, elementwise

    monkeypatch.setattr("tilewise_kernels.dispatch.INTERPRETED", True)  # for a GPU's layout of the cache
    cache = kernels.KVCache(1, 64, 32, 4, 128, torch.bfloat16, "cpu")
    for lengths in ([1], [16], [1, 1, 7], [1] * 16, [300, 1]):
        rows, count = sum(lengths), len(lengths)
        step = work.plan_step(cache, 28, [rows] * count, lengths, [range(64)] * count, None)
        qk, v = empty(rows, 36, 128).split([32, 4], 1)
        rotation = kernels.rotation(torch.zeros(rows, 64), torch.bfloat16)
        q = elementwise.rotate(qk, rotation, v, cache.keys[0], cache.values[0], step.plan)
        attention.paged(q, cache.keys[0], cache.values[0], step)
        attention.packed(*empty(rows + 1, 3, 16, 72).unbind(1), (0, 1, rows + 1))
    assert counts(compiled) == {"_rotate": 1, "_attend": 3, "_merge": 1}
    for program in compiled["_attend"]:
        wide = program.metadata.num_warps == 8 and program.metadata.target.arch == 90
        assert ("wgmma.mma_async" if wide else "mma.sync") in program.asm["ptx"]
        assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", program.asm["ptx"])  # pipelined loads of 16 bytes


def test_the_other_kernels_compile_once_for_any_number_of_rows(compiled):
    from tilewise_kernels.gpu import elementwise, sampling

    for rows in (1, 16, 17):
        x, weight, settings = empty(rows, 3584), empty(3584), torch.zeros(rows, 3)
        elementwise.rms_norm(x, weight, 1e-6)
        elementwise.add_rms_norm(x, x, weight, 1e-6)
        elementwise.activate(empty(rows, 2 * 18944), "silu", True)
        for name in ("gelu", "gelu_new", "quick_gelu", "relu"):
            elementwise.activate(empty(rows, 4304), name, False)
        elementwise.rotate(empty(rows, 3, 16, 64)[:, 1], kernels.rotation(torch.zeros(rows, 32), torch.bfloat16))
        elementwise.patchify(empty(14, 14 * rows, 3, dtype=torch.uint8), 14, torch.ones(3), torch.ones(3), x.dtype)
        sampling.cutoff(torch.empty(rows, 151_666), settings[:, 1:2], settings[:, :1].long(), settings[:, 2:])
    assert counts(compiled) == {"_norm": 2, "_activate": 5, "_rotate": 1, "_patchify": 1, "_cutoff": 1}


@pytest.mark.parametrize(("coding", "groups"), [(INT8, 1), (FLOAT8, 32), (Coding(4, (1.0,) * 16), 64)])
def test_a_quantized_product_compiles_twice_for_few_rows_and_once_for_many(compiled, coding, groups):
    from tilewise_kernels.gpu import quantized

    codes, zeros = (empty(32, width, dtype=torch.uint8) for width in (512 * coding.bits, groups))
    coded = Coded(coding, codes, empty(32, groups), zeros, torch.ones(16) if coding.table else None)
    for rows in (1, 16, 17, 64, 65, 128):
        quantized.multiply(empty(rows, 4096), coded)
    assert counts(compiled) == {"_multiply": 2, "_decode": 1}
