import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tiny
from tilewise import CheckpointError, EngineDeadError, testing
from tilewise.contract import DecoderConfig
from tilewise.runner import memory
from tilewise.runner.runner import Runner
from tiny import assert_same, greedy, mixed, prompt, run

UP = "model.text_model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda weights: {name: value for name, value in weights.items() if name != UP}, f"{UP} is missing"),
        (lambda weights: weights | {"model.extra.weight": torch.zeros(1)}, "model.extra.weight is left over"),
        (lambda weights: weights | {UP: torch.zeros(3, 4)}, rf"{UP} has shape \[3, 4\], but .* \[70, 48\]"),
        (lambda weights: {f"x.{name}": value for name, value in weights.items()}, r"missing; x\.lm_head.* left over"),
    ],
)
def test_a_weight_that_is_missing_left_over_or_misshapen_is_named(start, tmp_path, edit, fault):
    with pytest.raises(CheckpointError, match=fault):
        start(model=tiny.save(tmp_path, edit=edit))


def test_weights_load_from_shards_of_an_older_format_and_a_lost_shard_is_named(start, plain, tmp_path):
    file = tiny.save(tmp_path) / "model.safetensors"
    weights = load_file(file)
    places = {name: f"part{index % 2}.bin" for index, name in enumerate(weights)}
    for shard in set(places.values()):
        torch.save({name: weights[name] for name in weights if places[name] == shard}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    file.unlink()
    assert_same(run(start(model=tmp_path), mixed()), run(plain, mixed()))
    (tmp_path / "part1.bin").unlink()
    with pytest.raises(CheckpointError, match=r"lacks part1\.bin"):
        start(model=tmp_path)


def test_dummy_weights_need_no_weight_file(start, tmp_path):
    (tiny.save(tmp_path) / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(CheckpointError, match="damaged"):
        start(model=tmp_path)
    assert len(run(start(model=tmp_path, load_format="dummy"), mixed())[0].outputs[0].token_ids) == 8


@pytest.mark.parametrize(
    "decoder",
    [
        {"model_type": "qwen3", "head_dim": 16},
        {"model_type": "qwen2"},
        {"model_type": "mistral", "sliding_window": 300},
        {"model_type": "phi3"},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ],
    ids=str,
)
def test_the_one_decoder_equals_each_of_transformers(tmp_path, decoder):
    testing.parity(testing.Subject(tiny.save(tmp_path, **decoder)), testing.Case((90, 60)))


def test_the_context_is_fitted_to_memory_unless_it_was_asked_for(start, caplog):
    assert start(num_gpu_blocks_override=5).max_model_len == 80
    assert "cut from 512 to 80" in caplog.text
    with pytest.raises(ValueError, match="cannot hold a context of 81"):
        start(num_gpu_blocks_override=5, max_model_len=81)
    with pytest.raises(ValueError, match="at most 512"):
        start(max_model_len=513)


@pytest.mark.parametrize("context", [512, 20])
def test_profiling_covers_what_one_step_admits_and_logs_where_memory_went(start, monkeypatch, caplog, context):
    batches, steps, encode, forward = [], [], Runner.encode, Runner.forward
    monkeypatch.setattr(Runner, "encode", lambda *a: batches.append(len(a[1])) or encode(*a))
    monkeypatch.setattr(Runner, "forward", lambda *a: steps.append([piece.length for piece in a[1]]) or forward(*a))
    options = {"max_num_batched_patches": 48, "max_num_batched_tokens": 90, "max_num_seqs": 9, "max_model_len": context}
    start(**options)
    assert not batches + steps  # the default start on a CPU runs nothing
    with caplog.at_level(logging.INFO, "tilewise"):
        start(skip_mm_profiling=False, limit_mm_per_prompt={"image": 10}, **options)
    assert batches == [3, 3, 3, 1]
    assert (sum(steps[-1]), len(steps[-1])) == (90, 9)
    assert all(part in caplog.text for part in ("weights", "a step", "image caches", "KV cache"))


def test_engine_options_apply_to_all_requests_and_a_request_may_undo_them(start, plain):
    llm, question = start(mm_processor_kwargs={"do_image_splitting": False}), prompt((90, 90))
    unsplit = question | {"mm_processor_kwargs": {"do_image_splitting": False}}
    split = question | {"mm_processor_kwargs": {"do_image_splitting": True}}
    assert_same(run(llm, [question, split], greedy(2)), run(plain, [unsplit, question], greedy(2)))


@pytest.mark.parametrize("options", [{"kv_cache_dtype": "fp8"}, {"dtype": "int4"}, {"max_num_seqs": 0}], ids=str)
def test_an_unsupported_option_is_refused_by_name(start, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        start(**options)


def test_vllms_harmless_options_are_accepted_and_none_means_the_default(start, plain):
    llm = start(enable_mm_embeds=True, swap_space=4, kv_cache_dtype="auto", pipeline_parallel_size=1, max_num_seqs=None)
    assert_same(run(llm, "a", greedy(detokenize=True, spaces_between_special_tokens=True)), run(plain, "a"))
    llm.shutdown()
    with pytest.raises(EngineDeadError, match="shut down"):
        run(llm, "a")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/box",
            {"pod/memory.max": 1000, "pod/memory.current": 700, "pod/memory.stat": "anon 500\ninactive_file 200"}
            | {"pod/box/memory.max": "max"},
        ),
        ("4:memory:/unmounted\n1:cpu:/", {"memory/memory.limit_in_bytes": 800, "memory/memory.usage_in_bytes": 300}),
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limit_is_found(tmp_path, membership, files):
    for name, content in (
        {f"sys/fs/cgroup/{n}": c for n, c in files.items()} | {"proc/self/cgroup": membership}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert list(memory.container_room(tmp_path)) == [500]


def test_the_kv_cache_stays_within_a_containers_limit(start, monkeypatch):
    monkeypatch.setattr(memory, "container_room", lambda root: [500 * 2**20])
    llm = start(max_num_seqs=10**4)
    assert 0 < llm.stats().total_blocks * llm._engine._runner._shard.block_bytes(16) < 100 * 2**20


def test_rope_axes_given_as_the_sizes_of_sections_are_refused():
    with pytest.raises(CheckpointError, match="rope_axes has 3 entries, but RoPE has 64 frequencies"):
        DecoderConfig(transformers.LlamaConfig(), rope_axes=(24, 20, 20))


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}], ids=str)
def test_the_programs_default_dtype_changes_no_answer(start, options):
    expected = run(start(**options), mixed())
    torch.set_default_dtype(torch.bfloat16)
    try:
        outputs = run(start(**options), mixed())
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(outputs, expected)
