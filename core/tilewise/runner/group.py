"""The connection between the ranks of one model. It leaves torch.distributed's global state alone."""

import os
import pickle
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewise.layers.sharding import Rank

_HANDSHAKE = timedelta(minutes=2)
_FOREVER = timedelta(days=3650)  # ranks idle between requests; a lost one shows as a closed connection
_ON_NCCL_ERROR = "TORCH_NCCL_ASYNC_ERROR_HANDLING"  # read as a group is made


class Group:
    """Objects travel through gloo, and tensors through gloo or NCCL. Until `connect`, it only knows its place."""

    def __init__(self, index: int = 0, count: int = 1) -> None:
        self.index, self.count = index, count
        self.rank = Rank(index, count, self.total)
        self._control: Any = None
        self._data: Any = None

    def connect(self, store: dist.Store, address: str, device: torch.device) -> None:
        # Only these private options choose the address; by default gloo listens on the host name's.
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname=address)], _HANDSHAKE
        self._control = self._data = dist.ProcessGroupGloo(store, self.index, self.count, options)
        self._control.set_timeout(_FOREVER)
        if device.type == "cuda":
            self._data = self._connect_nccl(dist.PrefixStore("nccl", store))

    def _connect_nccl(self, store: dist.Store) -> Any:
        """torch ends a process whose collective fails. A worker may end so, but rank 0 is the caller's process."""
        spared = self.index == 0 and _ON_NCCL_ERROR not in os.environ
        if spared:
            os.environ[_ON_NCCL_ERROR] = "0"
        try:
            return dist.ProcessGroupNCCL(store, self.index, self.count, dist.ProcessGroupNCCL.Options())
        finally:
            if spared:
                del os.environ[_ON_NCCL_ERROR]

    def abort(self) -> None:
        """Unlike gloo, NCCL would wait for a lost rank."""
        if self._data is not self._control:
            self._data.abort()

    def total(self, x: Tensor) -> Tensor:
        if self.count > 1:
            self._data.allreduce([x]).wait()
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """From rank 0."""
        if self.count > 1:
            self._data.broadcast([x]).wait()
        return x

    def send(self, x: Tensor, to: int) -> None:
        self._wait(self._data.send([x.contiguous()], to, 0))

    def receive(self, into: Tensor, sender: int) -> Tensor:
        self._wait(self._data.recv([into], sender, 0))
        return into

    def _wait(self, transfer: dist.Work) -> None:
        """gloo's transfers keep the handshake's timeout unless they get another. One would make NCCL block the host."""
        if self._data is self._control:
            transfer.wait(_FOREVER)
        else:
            transfer.wait()

    def send_object(self, value: object, to: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for tensor in (torch.tensor([len(data)]), data):
            self._control.send([tensor], to, 1).wait(_FOREVER)

    def receive_object(self, sender: int) -> Any:
        """Ranks trust one another: they are one program."""
        length = torch.empty(1, dtype=torch.int64)
        self._control.recv([length], sender, 1).wait(_FOREVER)
        data = torch.empty(int(length), dtype=torch.uint8)
        self._control.recv([data], sender, 1).wait(_FOREVER)
        return pickle.loads(data.numpy().data)

    def gather_objects(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0; nothing on the others."""
        if self.index == 0:
            return [value, *(self.receive_object(sender) for sender in range(1, self.count))]
        self.send_object(value, 0)
        return []
