"""Host tensors that a plugin mixes into its device work, made safe to capture."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewise.runner.device import upload

_COPIES = (Tensor.to, Tensor.cuda, Tensor.type_as, Tensor.copy_)


class NotCapturable(Exception):
    """The work would not be the same when replayed."""


class HostData(TorchFunctionMode):
    """A graph would keep the address of a host tensor, and read whatever lies there later.

    So a rehearsal uploads each host tensor that meets the device, and keeps it. After `freeze`, the work gets those
    constants in place of its host tensors, provided that these come out the same again.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._constants: list[tuple[Tensor, Tensor]] = []  # on the host and on the device
        self._next: int | None = None

    def freeze(self) -> None:
        self._next = 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is Tensor.pin_memory:  # its allocator makes calls that a capture forbids
            return args[0]
        if len(args) == 1 and not kwargs and function is not Tensor.cuda:  # most calls read a shape or a stride
            return function(*args)
        leaves = tree_leaves((args, kwargs))
        if self._device.type != "cpu" and (function is Tensor.cuda or any(map(self._names_device, leaves))):
            if function in (*_COPIES, Tensor.__setitem__) and _lands_on_host(function, leaves):
                raise NotCapturable("it reads a result on the host")

            def move(tensor: Tensor) -> Tensor:
                # Elsewhere than in a copy, a host tensor without dimensions is passed by value, like a number.
                return self._constant(tensor) if tensor.is_cpu and (tensor.ndim or function in _COPIES) else tensor

            args, kwargs = tree_map_only(Tensor, move, (args, kwargs))
        return function(*args, **kwargs or {})

    def _names_device(self, value: object) -> bool:
        place = value.device if isinstance(value, Tensor) else value
        return isinstance(place, torch.device | str) and str(place).partition(":")[0] == self._device.type

    def _constant(self, host: Tensor) -> Tensor:
        if self._next is None:
            self._constants.append((host.clone(), upload(host, self._device, host.dtype)))
            return self._constants[-1][1].clone()
        if self._next == len(self._constants) or not _same(host, self._constants[self._next][0]):
            raise NotCapturable("its host tensors differ from one run to the next")
        self._next += 1
        return self._constants[self._next - 1][1].clone()  # the work may write to it


def _lands_on_host(function: Callable[..., Any], arguments: list[Any]) -> bool:
    if function in (Tensor.copy_, Tensor.__setitem__):
        return arguments[0].is_cpu
    return any(value.is_cpu if isinstance(value, Tensor) else str(value) == "cpu" for value in arguments[1:])


def _same(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and one.equal(other)
