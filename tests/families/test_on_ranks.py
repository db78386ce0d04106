import json
import shutil

import peft
import pytest
import torch
from llava.tests import variants as llava
from safetensors.torch import load_file, save_file

from tilewise import LLM, LoRARequest, testing
from tiny import assert_same, greedy, run

SMALL = {"dtype": "float32", "max_model_len": 4096, "max_num_seqs": 4}


def asking(llm, *images):
    return {
        "prompt": "and".join([llm.intake.placeholder] * len(images)) + "What",
        "multi_modal_data": {"image": images},
    }


def answers_on(ranks, folder, prompts):
    llm = LLM(folder, tensor_parallel_size=ranks, skip_mm_profiling=False, **SMALL)
    try:
        return run(llm, prompts, greedy(4))
    finally:
        llm.shutdown()


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_family_gives_the_tokens_of_one_process(checkpoint_of, family, ranks):
    alone = LLM(checkpoint_of(family), **SMALL)
    wide, square = testing.picture((700, 300)), testing.picture((90, 90))
    [embedded] = alone.embed_images([wide], use_tqdm=False)
    prompts = [asking(alone, square), asking(alone, wide, square), asking(alone, embedded), "What is this?"]
    assert_same(answers_on(ranks, checkpoint_of(family), prompts), run(alone, prompts, greedy(4)))


def test_llava_takes_embeddings_and_features_on_eight_ranks(tmp_path):
    folder = llava.LLAVA.write(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"num_attention_heads": 12, "num_key_value_heads": 12}
    alone = LLM(testing.save_checkpoint(folder, config, None), **SMALL)
    embeddings, features = (torch.randn(2, 576, width, generator=torch.manual_seed(0)).half() for width in (48, 32))
    prompts = [asking(alone, *embeddings), asking(alone, *features)]
    assert_same(answers_on(8, folder, prompts), run(alone, prompts, greedy(4)))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_internlm2s_interleaved_wqkv_equals_pefts_merge(checkpoint_of, tmp_path):
    folder = checkpoint_of("internvl")
    weights, model = load_file(folder / "model.safetensors"), torch.nn.Module()
    for name in (name.removesuffix(".weight") for name in weights if name.endswith(("wqkv.weight", "attn.qkv.weight"))):
        *path, last = name.split(".")
        parent = model
        for part in path:
            parent = parent._modules.setdefault(part, torch.nn.Module())
        parent.add_module(last, torch.nn.Linear(*reversed(weights[f"{name}.weight"].shape), bias=False))
    model.load_state_dict(weights, strict=False)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["wqkv", "qkv"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    merged = shutil.copytree(folder, tmp_path / "merged")
    save_file(weights | model.merge_and_unload().state_dict(), merged / "model.safetensors")

    llm = LLM(folder, enable_lora=True, tensor_parallel_size=2, **SMALL)
    prompts = [asking(llm, testing.picture((90, 90))), "What is this?"]
    adapted = run(llm, prompts, greedy(4), lora_request=LoRARequest("a", 1, tmp_path / "adapter"))
    assert_same(adapted, run(LLM(merged, **SMALL), prompts, greedy(4)))
    assert adapted[1].outputs != run(llm, prompts, greedy(4))[1].outputs
    llm.shutdown()
