"""A CUDA graph's semantics on a CPU.

A capture keeps each operation with its very tensors and the values of its numbers, and leaves NaN in what it makes.
A replay runs no Python of the work, and writes to the same memory. Reading a value on the host is an error.
"""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tilewise_kernels.dispatch import INTERPRETED

_WAITING = {"item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero"}


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.made = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__ in _WAITING:
            raise RuntimeError(f"{operation} waits for the device")
        run = partial(operation, *args, **kwargs or {})
        result = run()
        given = {_memory(tensor) for tensor in _tensors((args, kwargs))}
        made = {index: tensor for index, tensor in enumerate(_tensors(result)) if _memory(tensor) not in given}
        self.made += made.values()

        def again():
            results = _tensors(run())
            for index, tensor in made.items():
                tensor.copy_(results[index])

        self.steps.append(again)
        return result

    def replay(self):
        for step in self.steps:
            step()

    @contextmanager
    def recording(self):
        with ExitStack() as stack:
            if INTERPRETED:
                from triton.runtime.interpreter import GridExecutor

                def launch(*args, run=GridExecutor.__call__, **kwargs):
                    self.steps.append(partial(run, *args, **kwargs))
                    with _disable_current_modes(), torch._C.DisableTorchFunction():
                        self.steps[-1]()

                stack.enter_context(mock.patch.object(GridExecutor, "__call__", launch))
            with self:
                yield


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and not leaf.is_mkldnn]


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


class Recorder:
    def __init__(self, device):
        self.device, self.taken = device, 0

    def free_bytes(self):
        return 2**40 - self.taken

    def rehearse(self):
        return _Tape().recording()

    @contextmanager
    def capture(self):
        tape = _Tape()
        with tape.recording():
            yield tape.replay
        for tensor in tape.made:
            self.taken += tensor.nbytes
            if tensor.is_floating_point():
                tensor.fill_(torch.nan)
