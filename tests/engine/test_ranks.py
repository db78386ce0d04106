import asyncio
import os
import signal
import subprocess
import sys
import textwrap

import cloudpickle
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewise_kernels as kernels
from tilewise import AsyncLLM, EngineDeadError, InputError, SamplingParams, StructuredOutputsParams, testing
from tilewise.intake.images import open_image
from tilewise.layers.decoder import Decoder
from tilewise.layers.sharding import Rank
from tilewise.runner.encoding import Part
from tilewise_smolvlm.model import SmolVLMVision
from tiny import assert_same, greedy, mixed, prompt, run


def workers():
    return [child for child in psutil.Process().children() if "tilewise.child" in " ".join(child.cmdline())]


@settings(derandomize=True, deadline=None, database=None)
@given(kv_heads=st.integers(1, 9), group=st.integers(1, 8), count=st.integers(1, 16), length=st.integers(16, 40000))
def test_every_head_and_column_is_on_exactly_one_rank_beside_its_kv_head(kv_heads, group, count, length):
    ranks = [Rank(index, min(count, kv_heads * group)) for index in range(min(count, kv_heads * group))]
    shares = [rank.heads(kv_heads * group, kv_heads) for rank in ranks]
    assert [head for heads, _ in shares for head in heads] == list(range(kv_heads * group))
    assert all(heads and {head // group for head in heads} == set(own) for heads, own in shares)
    assert [column for rank in ranks for column in rank.split(length)] == list(range(length))


def test_ranks_take_the_first_ones_precision_whatever_their_own_processor_would_choose(start, monkeypatch):
    fast = kernels.has_fast_bfloat16()
    monkeypatch.setattr(kernels, "has_fast_bfloat16", lambda: not fast)
    llm, job = start(dtype="auto", device="cpu", tensor_parallel_size=2), ([prompt()], greedy(1, logprobs=0))
    try:
        [got], [expected] = run(llm, *job), run(start(device="cpu"), *job)
    finally:
        llm.shutdown()
    assert got.outputs[0].cumulative_logprob == pytest.approx(expected.outputs[0].cumulative_logprob, abs=0.1)


def test_four_ranks_answer_as_one_through_faults_and_name_a_killed_rank(start, plain, monkeypatch):
    """3 KV heads, 5 vision heads and an odd vocabulary. One engine serves it all, since it is slow to start."""
    before = workers()
    llm = start(tensor_parallel_size=4, skip_mm_profiling=False, max_num_batched_tokens=50)
    prompts = [*mixed(), prompt(*plain.embed_images([testing.picture((40, 90))], use_tqdm=False))]
    params = greedy(20, prompt_logprobs=1)
    expected = run(plain, prompts, params)
    assert_same(run(llm, prompts, params), expected)
    assert llm._engine._runner.weight_bytes < 0.5 * plain._engine._runner.weight_bytes

    for count in (2, 6):  # fewer tiles than ranks, and more
        runner, tiles = llm._engine._runner, torch.randint(256, (count, 32, 32, 3), dtype=torch.uint8).unbind()
        *early, last = (runner.encode(tiles, part=Part(number, 3)) for number in (1, 2, 3))
        assert early == [[], []]
        torch.testing.assert_close(last, runner.encode(tiles), rtol=0, atol=0)

    with monkeypatch.context() as patch:
        patch.setattr(SmolVLMVision, "encode", lambda self, tiles: 1 / 0)
        error, text = run(llm, [prompt((77, 77)), prompts[1]], params, return_exceptions=True)
    assert "ZeroDivisionError" in str(error)
    assert_same([text], expected[1:2])

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        logits = Decoder.logits
        patch.setattr(Decoder, "logits", lambda *arguments: signal.raise_signal(signal.SIGINT) or logits(*arguments))
        run(llm, prompts)
    assert_same(run(llm, prompts, params), expected)

    own = [worker for worker in workers() if worker not in before]
    assert len(own) == 3
    monkeypatch.setattr(Decoder, "logits", lambda *arguments: own[1].kill() or logits(*arguments))
    with pytest.raises(EngineDeadError, match=r"rank \d was killed by signal 9"):
        run(llm, prompts)
    assert not psutil.wait_procs(own, timeout=10)[1]


def test_more_ranks_than_heads_are_refused():
    with pytest.raises(ValueError, match="only 6 attention heads"):
        Rank(0, 7).heads(6, 3)


def test_ranks_know_a_plugin_from_an_unguarded_main_script_and_end_with_it(tiny_folder, tmp_path):
    script = f"""
        import dataclasses, os, psutil, tilewise
        from tilewise_smolvlm.model import SmolVLMVision, model_spec

        class Blind(SmolVLMVision):
            def encode(self, tiles):
                features = super().encode(tiles)
                return features.with_values(features.values * 0)

        def hook(checkpoint):
            return dataclasses.replace(model_spec(checkpoint), vision=lambda: Blind(checkpoint.load_config()))

        tilewise.register_plugin(hook, "smolvlm")
        llm = tilewise.LLM({str(tiny_folder)!r}, tensor_parallel_size=2)
        from tilewise.testing import picture
        [item] = llm.embed_images([picture((90, 90))], use_tqdm=False)
        print(int(item.values.count_nonzero()), psutil.Process().children()[0].pid, flush=True)
        os.kill(os.getpid(), 9)
    """
    (tmp_path / "main.py").write_text(textwrap.dedent(script))
    # The worker shares the pipe, so this returns only once it has ended too.
    done = subprocess.run([sys.executable, tmp_path / "main.py"], stdout=subprocess.PIPE, text=True, timeout=200)
    assert (done.returncode, done.stdout.split()[0]) == (-9, "0")


def test_replicas_share_requests_give_the_same_answers_and_stop_together(tiny_folder, plain):
    before = workers()
    llm = AsyncLLM(tiny_folder, dtype="float32", data_parallel_size=2)
    own = [worker for worker in workers() if worker not in before]

    async def last(*arguments):
        return [output async for output in llm.generate(*arguments)][-1]

    async def scenario():
        assert_same(await asyncio.gather(*(last(one, greedy(99)) for one in mixed())), run(plain, mixed(), greedy(99)))
        assert all(stats.generated_tokens for stats in llm._host._stats)
        scoring = greedy(9, prompt_logprobs=1, n=2, temperature=1, seed=0)
        scores = (await last("a b c", scoring)).prompt_logprobs
        assert [*map(set, scores[1:])] == [*map(set, run(plain, "a b c", scoring)[0].prompt_logprobs[1:])]
        with pytest.raises(InputError, match="give them to prepare"):
            await last(await llm.prepare("a"), greedy())
        form = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"]))
        assert (await last("a", form)).outputs[0].text == "yes"
        with pytest.raises(InputError, match="forbid"):
            await last("a", greedy(allowed_token_ids=[5], stop_token_ids=[5], min_tokens=1))

        stream = llm.generate("a", greedy(500, n=200, temperature=1))
        await anext(stream)
        os.kill(own[0].pid, signal.SIGKILL)
        with pytest.raises(EngineDeadError, match="is lost"):
            [output async for output in stream]

    asyncio.run(scenario())
    assert not psutil.wait_procs(own, timeout=10)[1]


def test_images_reach_a_replica_whole_and_no_larger_than_they_are(tmp_path):
    translucent = testing.picture((9, 9)).convert("RGBA")
    translucent.putalpha(128)
    testing.picture((9, 9)).save(tmp_path / "a b.png")
    for item in (
        translucent.quantize(),
        torch.zeros(500, 3, 50, 50, dtype=torch.uint8)[0],
        (tmp_path / "a b.png").as_uri(),
    ):
        data = cloudpickle.dumps(source := open_image(item))
        assert len(data) < 20_000
        assert cloudpickle.loads(data).decode().tobytes() == source.decode().tobytes()
