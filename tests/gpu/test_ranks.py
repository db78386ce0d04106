"""What rank 0 does about a lost rank, before and beside the collectives."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tilewise import EngineDeadError
from tilewise.engine_args import EngineArgs
from tilewise.runner import group, ranks
from tilewise.runner.group import Group


@pytest.mark.parametrize(
    ("report", "cause"), [("", "rank 1 was killed by signal 9 while loading"), ("no room", "failed to load: no room")]
)
def test_a_rank_that_ends_before_rank_0_has_loaded_is_not_waited_for(report, cause, monkeypatch):
    worker = SimpleNamespace(ended=lambda: "was killed by signal 9", kill=lambda: None)
    monkeypatch.setattr(ranks, "_launch_here", lambda device, serves: [worker])
    monkeypatch.setattr(Group, "connect", lambda *_: pytest.fail("gloo would wait for minutes"))
    own = ranks.Ranks(EngineArgs(model="unread", tensor_parallel_size=2), 64, torch.device("cpu"))
    own._store.set("loaded/1", report)
    with pytest.raises(EngineDeadError, match=cause):
        own.connect()


def test_a_rank_that_never_shakes_hands_is_given_up(monkeypatch):
    worker = SimpleNamespace(ended=lambda: None, kill=lambda: None)
    monkeypatch.setattr(ranks, "_launch_here", lambda device, serves: [worker])
    monkeypatch.setattr(group, "_HANDSHAKE", timedelta(seconds=0.2))
    own = ranks.Ranks(EngineArgs(model="unread", tensor_parallel_size=2), 64, torch.device("cpu"))
    own._store.set("loaded/1", "")
    with pytest.raises(EngineDeadError, match="the ranks could not connect"):
        own.connect()


def test_connected_ranks_wait_for_one_another_longer_than_for_the_handshake(monkeypatch):
    monkeypatch.setattr(group, "_HANDSHAKE", timedelta(seconds=2))
    store = dist.HashStore()

    def run(case, index):
        own, x = Group(index, 2), torch.tensor([index + 1.0])
        own.connect(dist.PrefixStore(case, store), "127.0.0.1", torch.device("cpu"))
        time.sleep(2.5 * index)
        if case == "tensor":
            own.send(x, 0) if index else own.receive(x, 1)
        return own.gather_objects(index) if case == "object" else (own.total(x) if case == "sum" else x).item()

    with ThreadPoolExecutor(6) as pool:
        runs = [pool.submit(run, case, index) for case in ("object", "tensor", "sum") for index in range(2)]
    assert [each.result() for each in runs] == [[0, 1], [], 2, 2, 3, 3]


@pytest.mark.parametrize(("index", "given", "expected"), [(0, None, "0"), (0, "1", "1"), (1, None, None)])
def test_a_failed_collective_ends_the_callers_process_only_if_the_caller_asks(index, given, expected, monkeypatch):
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"

    class NCCL:
        Options = object

        def __init__(self, *_):
            self.handling = os.environ.get(name)

    monkeypatch.setattr(os, "environ", {name: given} if given else {})
    monkeypatch.setattr(dist, "ProcessGroupNCCL", NCCL, raising=False)
    assert Group(index, 2)._connect_nccl(dist.HashStore()).handling == expected
    assert os.environ.get(name) == given
