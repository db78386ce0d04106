"""From a kernel's Python function to machine code that runs on torch's own threads."""

import ctypes
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import chain
from typing import Concatenate

import llvmlite.binding as llvm
import numpy as np
import torch

from tilewise_kernels.dispatch import INTERPRETED
from tilewise_kernels.llvm.language import NO_MEMORY, Code, Target

type Call = tuple[Kernel, tuple[int, ...]]

DTYPES = (torch.float32, torch.bfloat16)

_compiling = threading.Lock()
_recorded: ContextVar[list[Call] | None] = ContextVar("recorded", default=None)


@cache
def target() -> Target:
    features = _machine_features()
    if features.get("avx512f"):
        return Target(16, 32, bool(features.get("avx512bf16")))
    return Target(8, 16, False) if features.get("avx") else Target(4, 32, False)


class Kernel:
    """Call it with integers, and with tensors' `data_ptr()`. It checks none of them."""

    def __init__(self, code: Code) -> None:
        body = "\n".join([*code.reserved, *code.lines])
        attributes = '"prefer-vector-width"="512" "min-legal-vector-width"="512"'
        source = "\n".join([*code.declarations, f"define void @run(ptr %frame) {attributes} {{\n{body}\nret void\n}}"])
        with _compiling:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
                llvm.get_host_cpu_name(), _machine_features().flatten(), opt=2, jit=True
            )
            module = llvm.parse_assembly(source)
            module.verify()
            passes = llvm.create_new_function_pass_manager()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_loop_rotate_pass()
            passes.run(module.get_function("run"), llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
            self._engine = llvm.create_mcjit_compiler(module, machine)  # it owns the machine code
            self._engine.finalize_object()
            self.address = self._engine.get_function_address("run")
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)

    def __call__(self, threads: int, *arguments: int) -> None:
        if (calls := _recorded.get()) is not None:
            calls.append((self, arguments))
            return
        frame = array("q", (0, *arguments))
        if threads > 1 and (pool := _openmp()):
            pool.GOMP_parallel(self.address, frame.buffer_info()[0], threads, 0)
        else:
            self._run(frame.buffer_info()[0])
        check(frame[0])


def check(counter: int) -> None:
    """Of a kernel that has run."""
    if counter >= NO_MEMORY:
        raise MemoryError("a kernel could not allocate its workspace")


@contextmanager
def recording() -> Iterator[list[Call]]:
    """Within it, this thread's calls of kernels are listed instead of made."""
    calls: list[Call] = []
    token = _recorded.set(calls)
    try:
        yield calls
    finally:
        _recorded.reset(token)


def kernel[**P](write: Callable[Concatenate[Code, P], None]) -> Callable[P, Kernel]:
    """Turns a function that writes a kernel for some sizes into one that returns it compiled, once for those sizes."""

    def build(*sizes: P.args, **named: P.kwargs) -> Kernel:
        code = Code(target())
        write(code, *sizes, **named)
        return Kernel(code)

    return cache(build)  # type: ignore[return-value]


def takes(x: torch.Tensor) -> bool:
    return x.is_cpu and x.dtype in DTYPES and not INTERPRETED


def has_vnni() -> bool:
    """Whether the processor multiplies bytes four at a time, in the registers that kernels use."""
    return bool(_machine_features().get("avx512vnni" if target().lanes == 16 else "avxvnni"))


def has_avx2_registers() -> bool:
    """Whether the registers that kernels use are AVX2's, which multiply integers."""
    return target().lanes == 8 and bool(_machine_features().get("avx2"))


def multiplies_bytes() -> bool:
    return has_vnni() or has_avx2_registers()


def listed(records: Sequence[Sequence[int]]) -> torch.Tensor:
    """Their number, then their fields, in int64. The number is no argument, so a tape can replay with other records."""
    return torch.from_numpy(np.fromiter(chain([len(records)], *records), np.int64))


def threads_for(work: int) -> int:
    """Waking the other threads pays from about this many values read or written."""
    return torch.get_num_threads() if work >= 2**15 else 1


@cache
def _machine_features() -> llvm.FeatureMap:
    return llvm.get_host_cpu_features()


@cache
def barrier() -> int:
    """The address of a function in which a kernel's threads wait for one another; 0 where there is only one."""
    return ((pool := _openmp()) and ctypes.cast(pool.GOMP_barrier, ctypes.c_void_p).value) or 0


@cache
def _openmp() -> ctypes.CDLL | None:
    """The thread pool that torch was linked with. A pool of our own would fight it for the cores."""
    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "GOMP_parallel"):
        return None
    library.GOMP_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    return library
