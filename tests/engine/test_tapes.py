from unittest.mock import patch

import pytest
import torch

import tilewise_kernels as kernels
import tiny
from tilewise.runner.encoding import Part
from tilewise_kernels.llvm import dense
from tiny import greedy, mixed, prompt, run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its heads suit the compiled attention, as a real model's do. The tower's MLP needs padding."""
    tower = {"hidden_size": 64, "intermediate_size": 132, "num_attention_heads": 4}
    return tiny.save(tmp_path_factory.mktemp("even"), tower=tower, hidden_size=192, intermediate_size=64)


@pytest.fixture
def replayed():
    with patch.object(kernels.Tape, "replay", autospec=True, side_effect=kernels.Tape.replay) as replay:
        yield lambda: {call.args[1] for call in replay.call_args_list}


@pytest.fixture(params=[{}, {"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def engines(request, start, folder):
    """One with tapes and one without."""
    options = {"model": folder, "device": "cpu", "max_num_batched_patches": 16} | request.param
    taped, eager = (start(enforce_eager=flag, **options) for flag in (False, True))
    if "quantization" not in options and not dense.pays(taped._engine._runner._shard.model.decoder.norm.weight):
        pytest.skip("this processor's products are not compiled ones")
    return taped, eager


def test_replayed_steps_give_the_very_log_probabilities_of_eager_ones(engines, replayed):
    taped, eager = engines
    prompts = [f"Count to {number}" for number in range(11)]
    params = [greedy(5 + 3 * number, allowed_token_ids=[40, 41, 42]) for number in range(11)]
    expected = [output.outputs[0] for output in run(eager, prompts, params)]
    assert not replayed()
    for _ in range(2):  # a size is recorded when it comes again
        assert [output.outputs[0] for output in run(taped, prompts, params)] == expected
    assert replayed() >= {1, 3, 5, 11}


def test_replayed_tiles_and_prompts_give_the_very_log_probabilities_of_eager_ones(engines, replayed):
    taped, eager = engines
    for size, words in [((80, 80), 1), ((90, 70), 9), ((70, 90), 4)]:
        asked = prompt(size, text="Look " * words)
        assert tiny.answer(taped, asked) == tiny.answer(eager, asked)
    assert taped._engine._runner._shard.model.vision.tower.tapes._tapes
    assert max(replayed()) > 32


def test_a_tile_in_halves_replays_each_and_gives_the_very_features_of_an_eager_whole(engines):
    taped, eager = (llm._engine._runner for llm in engines)
    for tile in torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8):
        [], [features] = (taped.encode([tile], part=Part(number, 2)) for number in (1, 2))
        assert features.equal(eager.encode([tile])[0])
    assert len(taped._shard.model.vision.tower.tapes._tapes) == 2


def test_each_adapter_has_tapes_of_its_own_until_it_is_evicted_and_a_mixed_step_has_none(start, folder, tmp_path):
    (first, first_merged), (second, second_merged) = (
        tiny.save_adapter(folder, tmp_path / str(seed), seed, modules_to_save=saved)
        for seed, saved in enumerate([None, ["input_layernorm"]])
    )
    options = {"max_num_batched_tokens": 3, "max_num_batched_patches": 16, "mm_processor_cache_gb": 0}
    llm = start(model=folder, device="cpu", enable_lora=True, max_loras=1, enable_prefix_caching=False, **options)
    models = (folder, first_merged, second_merged)
    base, *adapted = (run(start(model=model, enforce_eager=True), mixed()[:2]) for model in models)
    taped = []
    for request, expected in ((None, base), (first, adapted[0]), (second, adapted[1]), (None, base)):
        tiny.assert_same(run(llm, mixed()[:2], lora_request=request), expected)
        taped.append({adapter for adapter, _ in llm._engine._runner._shard._tapes._tapes._tapes})
    if dense.serves(torch.float32):
        assert [len(adapters) for adapters in taped] == [1, 2, 2, 2]
        assert taped[1] != taped[2]
    tiny.assert_same(run(llm, mixed()[:2], lora_request=[None, second]), [base[0], adapted[1][1]])
