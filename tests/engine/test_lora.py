import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from tilewise import InputError, LoRARequest
from tiny import assert_same, greedy, mixed, run

KINDS = {
    "every linear layer": {},
    "rank 128 on part of a fused layer": {"r": 128, "lora_alpha": 64, "target_modules": ["q_proj", "v_proj"]},
    "the vision tower alone": {"target_modules": r".*vision_model.*(fc1|k_proj|patch_embedding)"},
    "patterns and rsLoRA": {"use_rslora": True, "rank_pattern": {"up_proj": 2}, "alpha_pattern": {"o_proj": 20}},
    "the embedding and the output layer": {"target_modules": ["embed_tokens", "lm_head"]},
    "whole modules": {"target_modules": ["down_proj"], "modules_to_save": ["connector", "lm_head", "post_layernorm"]},
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def adapters(tiny_folder, tmp_path_factory, start):
    """Each kind of adapter, with the answers of PEFT's merged model."""
    saved = {kind: tiny.save_adapter(tiny_folder, tmp_path_factory.mktemp("lora"), **KINDS[kind]) for kind in KINDS}
    return {kind: (request, run(start(model=merged), mixed())) for kind, (request, merged) in saved.items()}


@pytest.fixture(scope="module")
def llm(start):
    return start(enable_lora=True, max_lora_rank=128, max_loras=3)


def rewritten(request, folder, rename):
    file = shutil.copytree(request.lora_path, folder / "adapter") / "adapter_model.safetensors"
    save_file({rename(name): tensor.clone() for name, tensor in load_file(file).items()}, file)
    return replace(request, lora_path=file.parent)


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_gives_the_merged_models_answers(llm, plain, adapters, kind):
    request, expected = adapters[kind]
    assert_same(run(llm, mixed(), lora_request=request), expected)
    with pytest.raises(AssertionError):
        assert_same(run(plain, mixed()), expected)


@pytest.mark.parametrize("ranks", [1, 2])
def test_more_adapters_than_fit_share_a_batch_with_the_base_and_the_caches_keep_them_apart(
    start, plain, adapters, ranks
):
    llm = start(enable_lora=True, max_lora_rank=128, max_loras=3, tensor_parallel_size=ranks)
    columns = [(None, run(plain, mixed())), *adapters.values()]
    requests = [request for request, _ in columns for _ in mixed()]
    for _ in range(2):
        outputs = run(llm, mixed() * len(columns), lora_request=requests)
        assert_same(outputs, [output for _, expected in columns for output in expected])
    llm.shutdown()


def test_keys_without_the_language_models_prefix_are_applied(llm, adapters, tmp_path):
    request, expected = adapters["every linear layer"]
    bare = rewritten(request, tmp_path, lambda name: name.replace("model.text_model.", "model."))
    assert_same(run(llm, mixed(), lora_request=bare), expected)


def test_keys_that_fit_no_layer_are_named_and_cost_only_their_request(llm, plain, adapters, tmp_path):
    stray = rewritten(adapters["every linear layer"][0], tmp_path, lambda name: name.replace("1.mlp.up", "9.mlp.up"))
    *errors, output = run(llm, mixed()[:3], lora_request=[stray, stray, None], return_exceptions=True)
    assert all(isinstance(error, InputError) and "layers.9.mlp.up_proj.lora_A" in str(error) for error in errors)
    assert_same([output], run(plain, mixed()[2:3]))


def test_an_adapter_saved_over_another_is_not_mistaken_for_it(llm, adapters, tmp_path):
    for kind in list(KINDS)[:2]:
        shutil.copytree(adapters[kind][0].lora_path, tmp_path, dirs_exist_ok=True)
        assert_same(run(llm, mixed(), lora_request=LoRARequest("same", 1, tmp_path)), adapters[kind][1])


def test_embeddings_can_be_made_with_an_adapters_vision_weights(llm, adapters):
    request, expected = adapters["the vision tower alone"]
    embeddings = llm.embed_images(mixed()[0]["multi_modal_data"]["image"], lora_request=request, use_tqdm=False)
    assert_same(run(llm, [tiny.prompt(*embeddings)], lora_request=request), expected[:1])
    assert not torch.is_inference(embeddings[0].values)


def test_what_cannot_be_applied_is_refused_by_name(start, plain, llm, adapters, tiny_folder, tmp_path):
    large = adapters["rank 128 on part of a fused layer"][0]
    for engine, request, cause in (
        (plain, large, "enable_lora"),
        (start(enable_lora=True), large, "rank 128, but the limit is 16; raise max_lora_rank"),
        (llm, tiny.save_adapter(tiny_folder, tmp_path, use_dora=True)[0], "use_dora"),
        (llm, tiny.save_adapter(tiny_folder, tmp_path / "p", init_lora_weights="pissa")[0], "changes the base"),
        (llm, LoRARequest("none", 1, tmp_path), "no adapter_config.json"),
    ):
        with pytest.raises(InputError, match=cause):
            run(engine, "a", greedy(), lora_request=request)


def test_one_adapter_more_than_fits_does_not_undo_batching(start, adapters):
    llm, requests = start(enable_lora=True, max_lora_rank=128, max_loras=3), [each for each, _ in adapters.values()][:4]
    run(llm, ["a"] * 40, greedy(16), lora_request=requests * 10)
    assert llm.stats().steps <= 32


def test_a_relative_path_means_the_present_folder(llm, adapters, monkeypatch):
    for request, expected in list(adapters.values())[:2]:
        monkeypatch.chdir(request.lora_path.parent)
        assert_same(run(llm, mixed(), lora_request=LoRARequest("here", 1, "adapter")), expected)
