"""The whole engine through the Triton path, with graphs or their stand-in, against the CPU path."""

import numpy as np
import pytest
import torch

import tiny
from tilewise import LLM
from tilewise_kernels import dispatch

from .targets import DEVICE, ON_GPU, cpu_path, needs_gpu, needs_triton_path

pytestmark = needs_triton_path
PROMPTS = [tiny.prompt((20, 30), text="Look"), tiny.prompt(text="at"), tiny.prompt(text="What is this and the image")]
PARAMS = [tiny.greedy(5), tiny.greedy(8, temperature=1, top_k=20, top_p=0.8, seed=1), tiny.greedy(7)]
OPTIONS = {
    "dtype": "float32",
    "block_size": 16,
    "max_num_seqs": 4,
    "mm_processor_kwargs": {"do_image_splitting": False},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Few heads, because the interpreter takes its time over each program."""
    return tiny.save(tmp_path_factory.mktemp("tiny"), num_attention_heads=2, num_key_value_heads=1)


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    monkeypatch.setattr("tilewise_kernels.work._PROGRAMS", 4)


def start(folder, **options):
    fixed = {"device": DEVICE.type, "async_scheduling": True, "num_gpu_blocks_override": 32, "skip_mm_profiling": True}
    return LLM(folder, **OPTIONS | fixed | options)


def on_cpu(folder, prompts=PROMPTS, params=PARAMS):
    with cpu_path():
        return tiny.run(LLM(folder, device="cpu", enforce_eager=True, **OPTIONS), prompts, params)


def test_chunked_mixed_steps_give_the_cpus_tokens_without_graphs(folder, replays):
    tiny.assert_same(
        tiny.run(start(folder, enforce_eager=True, max_num_batched_tokens=7), PROMPTS, PARAMS), on_cpu(folder)
    )
    assert not replays


def test_padded_replays_give_the_cpus_tokens_also_after_the_cache_moves(folder, replays):
    llm, expected = start(folder, enable_prefix_caching=False), on_cpu(folder)
    tiny.assert_same(tiny.run(llm, PROMPTS, PARAMS), expected)
    earlier = set(replays)
    assert len(replays) > len(earlier) > 0

    replays.clear()
    llm._engine._runner.allocate(32, 16)
    tiny.assert_same(tiny.run(llm, PROMPTS[1:], PARAMS[1:]), expected[1:])
    assert replays
    assert not earlier & set(replays)


def test_padding_rows_write_the_same_to_their_one_slot_whatever_ran_before(folder, replays):
    graphs, stored = start(folder)._engine._runner._shard._decode_graphs, []
    for first, count in [(10, 4), (10, 3), (20, 4), (20, 3)]:
        ids, tables = torch.arange(first, first + count, device=DEVICE), [[block] for block in range(count)]
        with torch.inference_mode():
            graphs.run(ids, np.zeros((count, 1), np.int64), [0] * count, tables)
        stored.append(graphs._cache.values[0][-1, 0].clone())
    torch.testing.assert_close(stored[1], stored[3])


def test_an_adapter_is_never_replayed_and_leaves_the_graphs_right(folder, replays, tmp_path):
    with cpu_path():
        adapter, merged = tiny.save_adapter(folder, tmp_path, modules_to_save=["post_attention_layernorm"])
    llm, job = start(folder, enable_lora=True), (PROMPTS[1:2], tiny.greedy(3))
    tiny.run(llm, *job)
    count = len(replays)
    tiny.assert_same(tiny.run(llm, *job, lora_request=adapter), on_cpu(merged, *job))
    assert len(replays) == count
    tiny.assert_same(tiny.run(llm, *job), on_cpu(folder, *job))
    assert len(replays) > count


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_add_each_residual_once(folder):
    llm, job = start(folder, tensor_parallel_size=2), (PROMPTS[:1], tiny.greedy(2))
    try:
        outputs = tiny.run(llm, *job)
    finally:
        llm.shutdown()
    tiny.assert_same(outputs, on_cpu(folder, *job))


def test_without_triton_the_engine_falls_back_to_the_same_tokens(folder, replays, monkeypatch, caplog):
    monkeypatch.setattr(dispatch, "_verdicts", {})
    monkeypatch.setattr("tilewise_kernels.gpu.trials.TRIALS", {})
    tiny.assert_same(tiny.run(start(folder), PROMPTS, PARAMS), on_cpu(folder))
    assert "paged_attention" in caplog.text
    assert not replays


@needs_gpu
def test_a_warm_engine_waits_for_nothing_but_its_tokens(folder):
    llm = start(folder, skip_mm_profiling=False, mm_processor_cache_gb=0, enable_prefix_caching=False)
    for _ in range(4):
        expected = tiny.run(llm, PROMPTS[:1], PARAMS[1])
    torch.cuda.set_sync_debug_mode("error")  # which lets a wait for an event pass
    try:
        outputs = tiny.run(llm, PROMPTS[:1], PARAMS[1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    tiny.assert_same(outputs, expected)
