"""When work is captured, and that a replay is never stale. Without a GPU, graphs are the stand-in's."""

import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewise_kernels as kernels
import tiny
from tilewise.contract import Jagged
from tilewise.runner import capture
from tilewise.runner.graphs import Graphs, bucket
from tilewise.runner.host_data import HostData, NotCapturable
from tilewise_kernels import work

from .targets import DEVICE, ON_GPU, needs_gpu

ELSEWHERE = torch.device("meta")  # a device that is not the host


@pytest.fixture
def graphs(replays):
    return Graphs("test", capture.recorder(DEVICE), budget=2**30, patience=1)


def run(graphs, compute, key=0):
    return graphs.run(key, lambda: Jagged.of([compute()])).values


def test_a_bucket_wastes_less_than_sixteen_rows_and_there_are_few():
    assert all(0 <= bucket(count) - count < min(count, 16) for count in range(1, 513))
    assert len({bucket(count) for count in range(1, 257)}) == 20


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 70) | st.integers(1, 100_000), min_size=1, max_size=40), st.integers(1, 40))
def test_decoding_covers_each_key_once_in_a_layout_that_ignores_the_contexts(contexts, kv_heads):
    cache, count = kernels.KVCache(0, 1, 32, kv_heads, 8, torch.float16, "cpu"), len(contexts)
    step, least = (
        work.plan_step(cache, kv_heads, starts, [1] * count, [range(3200)] * count, None)
        for starts in ([context - 1 for context in contexts], [0] * count)
    )
    assert (step.prefill, step.decode, step.merges) == (least.prefill, least.decode, least.merges)
    assert len(step.plan) <= kernels.decode_plan_size(cache, count, max(contexts))
    items = step.plan[step.decode.start : step.decode.stop].view(-1, work.FIELDS)
    for row, first, end in step.plan[step.merges.start : step.merges.stop].view(-1, 3).tolist():
        begins, ends = items[first:end, 5:].T.tolist()
        assert [*begins, contexts[row]] == [0, *ends]
        assert all(begin < end for begin, end in zip(begins, ends, strict=True))


def test_a_replay_reads_new_inputs_runs_no_python_and_keeps_earlier_results(graphs):
    x, calls, results = torch.zeros(3, device=DEVICE), [], []
    for value in range(1, 6):
        x.fill_(value)
        results.append(run(graphs, lambda value=value: calls.append(value) or x * 2))
    assert [result[0].item() for result in results] == [2, 4, 6, 8, 10]
    assert set(calls) == {1, 2}


def test_rare_shapes_and_results_with_nan_get_no_graph(graphs, replays):
    x = torch.ones(3, device=DEVICE)
    for key in range(5):
        run(graphs, lambda: x + 1, key)
        run(graphs, lambda: x * torch.nan, "faulty")
    assert not replays
    run(graphs, lambda: x + 1, "faulty")
    assert replays


def test_capturing_ends_when_the_budget_is_spent(replays):
    graphs, x = Graphs("test", capture.recorder(DEVICE), budget=1, patience=0), torch.ones(2**23, device=DEVICE)
    for key in [0, 1, 0, 1]:
        run(graphs, lambda: x + 1, key)
    assert len(set(replays)) == 1


@pytest.mark.parametrize("fault", ["waits", "counts"])
def test_work_that_cannot_be_replayed_falls_back_to_eager_runs(graphs, fault, caplog):
    x, counter = torch.zeros(1, device=DEVICE), itertools.count()
    compute = {"waits": lambda: x + x.item(), "counts": lambda: x + next(counter)}[fault]
    for _ in range(2):
        run(graphs, compute)
    x.fill_(100)
    assert run(graphs, compute).item() == {"waits": 200, "counts": 104}[fault]
    assert "no more CUDA graphs are captured for the test" in caplog.text


@pytest.fixture
def wait(monkeypatch):
    """Waits for the device. Without one, it does what torch would in the debug mode that is set."""
    if ON_GPU:
        return torch.ones(1, device=DEVICE).item
    modes = ["default"]
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)

    def wait():
        if modes[-1] == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        if modes[-1] == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    return wait


def test_a_rehearsal_refuses_its_own_waits_and_no_other_threads(wait, recwarn):
    with capture.Recorder(DEVICE).rehearse(), ThreadPoolExecutor(1) as other:
        other.submit(wait).result()
        warnings.warn("of something else", stacklevel=1)
        with pytest.raises(NotCapturable, match="waits"):
            wait()
    wait()
    assert [str(each.message) for each in recwarn] == ["of something else"]


@needs_gpu
def test_a_graph_outlives_those_of_another_recorder():
    x, weight = (torch.randn(shape, device=DEVICE).half() for shape in [(16, 2**16), (2**16, 64)])  # takes a workspace
    kept, dropped = (Graphs("test", capture.Recorder(DEVICE), budget=2**30, patience=0) for _ in range(2))
    expected = run(dropped, lambda: x @ weight)
    run(kept, lambda: x @ weight)
    del dropped
    torch.cuda.empty_cache()
    assert kernels.agree(run(kept, lambda: x @ weight), expected)


def test_the_vision_tower_is_replayed_on_new_pixels(start, replays):
    options = {"mm_processor_cache_gb": 0, "num_gpu_blocks_override": 32, "skip_mm_profiling": True}
    graphed, eager = start(**options), start(enforce_eager=True, **options)
    for size in range(80, 86):
        ours, theirs = (
            llm.embed_images(tiny.testing.picture((size, size)), use_tqdm=False)[0] for llm in (graphed, eager)
        )
        torch.testing.assert_close(ours.values, theirs.values)
    assert len(replays) == 4


@pytest.mark.parametrize(
    "use",
    [
        lambda x, host: x[host],
        lambda x, host: x[:, host],
        lambda x, host: host.to(x),
        lambda x, host: host.to(device=x.device),
        lambda x, host: host.pin_memory().to("meta", non_blocking=True),
        lambda x, host: host.sum().type_as(x),
        lambda x, host: x[0, :2].copy_(host),
    ],
)
def test_host_tensors_become_constants_and_one_that_changes_is_refused(use, monkeypatch):
    x, constants = torch.ones(3, 3, device=ELSEWHERE), HostData(ELSEWHERE)
    with constants:
        expected = use(x, torch.tensor([0, 1]))
    constants.freeze()
    monkeypatch.delattr("tilewise.runner.host_data.upload")
    with constants:
        assert use(x, torch.tensor([0, 1])).shape == expected.shape
    constants.freeze()
    with pytest.raises(NotCapturable, match="differ"), constants:
        use(x, torch.tensor([0, 2]))


@pytest.mark.parametrize(
    "read", [lambda x: x.to("cpu", non_blocking=True), lambda x: x.to(device="cpu"), lambda x: torch.empty(3).copy_(x)]
)
def test_a_copy_to_the_host_is_refused(read):
    x = torch.ones(3, device=ELSEWHERE)
    with pytest.raises(NotCapturable, match="on the host"), HostData(ELSEWHERE):
        read(x)
