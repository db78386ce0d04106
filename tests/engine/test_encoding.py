"""Tiles that are encoded over several steps."""

import weakref
from dataclasses import replace
from itertools import groupby

import pytest
import torch

import tiny
from tilewise import RequestError, RequestOutputKind
from tilewise.engine.profiling import _AtOnce
from tilewise.layers import vit
from tilewise.runner.encoding import Part
from tilewise.runner.runner import Runner
from tilewise_smolvlm.model import SmolVLMVision
from tiny import assert_same, greedy, prompt, run

LAYERS = 6
ONE_TILE = {"mm_processor_kwargs": {"do_image_splitting": False}}  # of 16 patches


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("deep"), tower={"num_hidden_layers": LAYERS})


@pytest.fixture
def llm(start, folder, monkeypatch):
    """While a request streams, a step takes 6 patches. Images are cut at once."""
    options = {"max_num_batched_patches": 12, "mm_processor_cache_gb": 0, "enable_prefix_caching": False}
    llm = start(model=folder, device="cpu", num_speculative_tokens=0, enable_lora=True, enforce_eager=True, **options)
    monkeypatch.setattr(llm._engine._workers, "submit", _AtOnce().submit)
    return llm


@pytest.fixture
def calls(monkeypatch):
    calls = []
    for owner, name in [(vit._Layer, "layer"), (Runner, "decoder")]:
        monkeypatch.setattr(owner, "forward", lambda *a, n=name, f=owner.forward: calls.append(n) or f(*a))
    return calls


def layers_in_a_row(calls):
    return [len(list(alike)) for name, alike in groupby(calls) if name == "layer"]


def add(llm, name, one, params=None, lora=None):
    llm._engine.add(name, llm.intake.request(one, params or greedy(), lora))


def finish(llm):
    results = {}
    while llm._engine.busy:
        for name, result in llm._engine.step():
            if results.setdefault(name, result) is not result:
                results[name].extend(result)
    return results


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_a_stream_gets_tokens_between_a_tiles_layers_unless_it_is_read_only_at_its_end(llm, calls, kind):
    prompts, params = ["Once", prompt((40, 40), **ONE_TILE)], greedy(output_kind=kind)
    for name, one in enumerate(prompts):
        add(llm, name, one, params)
    results = finish(llm)
    assert layers_in_a_row(calls) == ([6] if kind is RequestOutputKind.FINAL_ONLY else [2, 2, 2])
    calls.clear()
    assert_same([results[0], results[1]], run(llm, prompts, params))
    assert layers_in_a_row(calls) == [6]
    assert params.output_kind is kind


def test_an_aborted_tile_stops_within_a_step_and_leaves_nothing_in_the_next(llm, calls):
    other = prompt((50, 30), **ONE_TILE)
    add(llm, "aborted", prompt((40, 40), **ONE_TILE))
    llm._engine.step()
    llm._engine.abort("aborted")
    add(llm, "other", other)
    result = finish(llm)["other"]
    assert calls.count("layer") == 2 + LAYERS
    assert_same([result], run(llm, [other]))


def test_an_aborted_tile_is_freed_though_no_other_follows(llm):
    add(llm, "aborted", prompt((40, 40), **ONE_TILE))
    llm._engine.step()
    begun = weakref.ref(llm._engine._runner._shard._encoding)
    llm._engine.abort("aborted")
    finish(llm)
    assert begun() is None


def test_every_step_of_a_tile_runs_a_layer_however_small_the_budget(llm, calls):
    llm._engine.limits = replace(llm._engine.limits, patches_while_streaming=1)
    add(llm, "tile", prompt((40, 40), **ONE_TILE), greedy(1))
    finish(llm)
    assert llm.stats().steps == calls.count("layer") == LAYERS


@pytest.mark.parametrize("adapted", ["the stream", "the tile"])
def test_an_adapter_reaches_only_its_own_side_of_the_steps_between_layers(llm, folder, tmp_path, adapted):
    adapter, _ = tiny.save_adapter(folder, tmp_path)
    prompts = {"the stream": "Once", "the tile": prompt((40, 40), **ONE_TILE)}
    adapters = [adapter if name == adapted else None for name in prompts]
    for (name, one), lora in zip(prompts.items(), adapters, strict=True):
        add(llm, name, one, lora=lora)
    results = finish(llm)
    assert_same([results[name] for name in prompts], run(llm, [*prompts.values()], lora_request=adapters))


def test_a_fault_in_a_later_part_costs_only_its_own_request(llm, monkeypatch):
    add(llm, "stream", "Once")
    add(llm, "broken", prompt((40, 40), **ONE_TILE))
    with monkeypatch.context() as patch:
        patch.setattr(llm._engine._runner._shard.model.vision.tower.layers[3], "forward", lambda *_: 1 / 0)
        results = finish(llm)
    assert isinstance(results["broken"], RequestError)
    assert_same([results["stream"]], run(llm, ["Once"]))


def guarded(self, tiles, encode=SmolVLMVision.encode):
    try:
        return encode(self, tiles)
    except Exception:
        return tiles


def twice(self, tiles, encode=SmolVLMVision.encode):
    tiles.values.add_(1)
    first = encode(self, tiles)
    tiles.values.neg_()
    return first.with_values(first.values - encode(self, tiles).values)


@pytest.mark.parametrize("parts", [2, 4, LAYERS + 3])
@pytest.mark.parametrize(
    "encode",
    [SmolVLMVision.encode, guarded, twice, lambda self, tiles: tiles],
    ids=["plain", "guarded", "twice", "no tower"],
)
def test_parts_give_the_bits_of_the_whole_and_repeat_no_layer_however_a_plugin_uses_its_tower(
    llm, calls, monkeypatch, encode, parts
):
    monkeypatch.setattr(SmolVLMVision, "encode", encode)
    runner, tiles = llm._engine._runner, torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8).unbind()
    whole, layers = runner.encode(tiles), len(calls)
    *early, last = (runner.encode(tiles, part=Part(number + 1, parts)) for number in range(parts))
    assert not any(early)
    assert len(calls) == 2 * layers
    torch.testing.assert_close(last, whole, rtol=0, atol=0)
