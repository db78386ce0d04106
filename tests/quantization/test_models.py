import pytest
import torch
from safetensors.torch import load_file

import tiny
from tilewise import testing
from tilewise.contract import Checkpoint, CheckpointError
from tilewise.engine_args import EngineArgs
from tilewise.layers.sharding import Rank
from tilewise.plugins import registry
from tilewise.runner.quantization.linear import QuantizedLinear
from tilewise.runner.weights import Model, load_checkpoint
from tiny import assert_same, greedy, mixed, run

from .library_layers import SCHEMES, quantize, write

# Those of the golden layers: q_proj, gate_proj and up_proj are [64, 32], and k_proj and v_proj [32, 32].
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), **SIZES)


def load(folder, rank=None, **options):
    checkpoint = Checkpoint.open(folder)
    spec = registry().claim(checkpoint)
    model, args = Model(spec, 64, rank or Rank()), EngineArgs(model=str(folder), **options)
    taken, _ = load_checkpoint(model, checkpoint, spec, args, torch.float32, torch.device("cpu"))
    return model, taken


def quantized_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedLinear)}


def prompt_logprobs(llm):
    outputs = run(llm, mixed(), greedy(1, prompt_logprobs=0))
    return torch.tensor([one.logprob for each in outputs for at in each.prompt_logprobs if at for one in at.values()])


@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if scheme != "w8a8"])
def test_a_checkpoint_answers_as_its_dequantized_model(start, base, tmp_path, scheme):
    quantized, dense = quantize(base, tmp_path, scheme)
    llm = start(model=quantized)
    assert len(quantized_layers(llm._engine._runner._shard.model)) == 8
    assert_same(run(llm, mixed()), run(start(model=dense), mixed()))


def test_eight_bit_inputs_stay_close_to_the_model_that_does_not_round_them(start, base, tmp_path):
    """Each product is off by about 1%, where unrelated models differ by 1 in a log-probability."""
    quantized, dense = quantize(base, tmp_path, "w8a8")
    expected = prompt_logprobs(start(model=dense))
    for llm in (start(model=quantized), start(model=dense, quantization="int8")):
        assert (prompt_logprobs(llm) - expected).abs().mean() < 0.04
    assert (prompt_logprobs(start(model=base)) - expected).abs().mean() > 0.4


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_int8_takes_every_linear_layer_but_the_patch_embedding(base, load_format):
    model, _ = load(base, quantization="int8", load_format=load_format)
    left = [name for name, module in model.named_modules() if hasattr(module, "packed")]
    assert left == ["vision.tower.embeddings.patch_embedding"]


def test_a_fused_layer_may_be_quantized_in_part_and_an_exempt_one_stays_as_it_is(start, base, tmp_path):
    quantized, dense = quantize(base, tmp_path, "awq", exempt=r"0\.self_attn\.k_proj|1\.self_attn\.[qkv]_proj|gate")
    llm = start(model=quantized, quantization="awq")
    names = quantized_layers(llm._engine._runner._shard.model)
    assert [name for name in names if "qkv" in name] == ["decoder.layers.0.self_attn.qkv_proj"]
    assert_same(run(llm, mixed()), run(start(model=dense), mixed()))


@pytest.mark.parametrize("scheme", ["gptq-act-order", "nf4-double", "fp8-block"])
def test_each_of_three_ranks_holds_its_share_though_groups_are_cut(base, tmp_path, scheme):
    folders = quantize(base, tmp_path, scheme, exempt="v_proj")
    for index in range(3):
        (quantized, _), (dense, _) = (load(folder, Rank(index, 3)) for folder in folders)
        for name, layer in quantized_layers(quantized).items():
            share = (expected := dense.get_submodule(name)).share
            x = torch.randn(3, len(share.ranges[0]) if share.dim else 32, generator=torch.Generator().manual_seed(0))
            torch.testing.assert_close(layer(x), expected(x))


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_adapter_on_a_quantized_model_gives_the_merged_models_answers(start, base, tmp_path, ranks):
    quantized, dense = quantize(base, tmp_path, "gptq-act-order")
    request, merged = tiny.save_adapter(dense, tmp_path)
    llm = start(model=quantized, enable_lora=True, tensor_parallel_size=ranks)
    expected = run(start(model=merged), mixed()) + run(start(model=dense), mixed())
    assert_same(run(llm, mixed() * 2, lora_request=[request] * 4 + [None] * 4), expected)
    llm.shutdown()


def test_a_bias_where_the_model_has_none_is_accepted_only_if_it_is_zero(tmp_path):
    quantized, _ = quantize(tiny.save(tmp_path / "base", **SIZES, mlp_bias=False), tmp_path, "gptq")
    file, name = quantized / "model.safetensors", "model.text_model.layers.0.mlp.up_proj.bias"
    write(file, load_file(file) | {name: torch.zeros(64)})
    load(quantized)
    write(file, load_file(file) | {name: torch.ones(64)})
    with pytest.raises(CheckpointError, match=r"up_proj\.bias is left over"):
        load(quantized)


def test_a_quantized_layer_of_the_wrong_shape_is_named(base, tmp_path):
    config = quantize(base, tmp_path, "awq")[0] / "config.json"
    config.write_text(config.read_text().replace('"intermediate_size": 64', '"intermediate_size": 96'))
    with pytest.raises(CheckpointError, match=r"gate_proj\.weight has shape \[64, 32\], but the config implies \[96"):
        load(config.parent)


def test_internlm2s_interleaved_rows_are_put_in_order_while_quantized(start, tmp_path):
    pytest.importorskip("tilewise_internvl")
    tokenizer = testing.small_tokenizer(["<img>", "</img>", "<IMG_CONTEXT>", "<|im_start|>", "<|im_end|>"], bos="<s>")
    decoder = SIZES | {"head_dim": 8, "num_hidden_layers": 1, "vocab_size": len(tokenizer), "bias": False}
    decoder |= {"model_type": "internlm2", "architectures": ["InternLM2ForCausalLM"], "max_position_embeddings": 512}
    config = {
        "model_type": "internvl_chat",
        "architectures": ["InternVLChatModel"],
        "vision_config": TOWER | {"image_size": 28, "patch_size": 14},
        "llm_config": decoder,
        "template": "internlm2-chat",
    }
    names = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.qkv_proj": "attention.wqkv",
        "self_attn.o_proj": "attention.wo",
        **{f"mlp.{ours}_proj": f"feed_forward.w{at}" for at, ours in enumerate(["gate", "down", "up"], 1)},
    }

    def as_published(weights):
        for ours, theirs in names.items():
            weights = {name.replace(ours, theirs): tensor for name, tensor in weights.items()}
        table = "vision_model.embeddings.position_embedding"
        return weights | {table: weights[table][None]}

    base = testing.save_checkpoint(tmp_path / "base", config, tokenizer, fused=["qkv"], edit=as_published)
    quantized, dense = quantize(base, tmp_path, "awq", section="llm_config")
    llm = start(model=quantized)
    layers = quantized_layers(llm._engine._runner._shard.model)
    assert "decoder.layers.0.self_attn.qkv_proj" in layers
    assert "vision.tower.layers.0.self_attn.qkv_proj" not in layers
    assert_same(run(llm, mixed()), run(start(model=dense), mixed()))


@pytest.mark.parametrize("scheme", ["w4a16", "nf4-double"])
def test_quantized_pixtral_starts_with_the_profiling_run_and_its_tower_may_be_quantized(start, tmp_path, scheme):
    pytest.importorskip("tilewise_pixtral")
    tokenizer = testing.small_tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], bos="<s>")
    decoder = {"model_type": "mistral", "num_hidden_layers": 1, "max_position_embeddings": 512}
    config = {
        "model_type": "llava",
        "image_token_index": tokenizer.convert_tokens_to_ids("[IMG]"),
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
        "text_config": SIZES | decoder | {"vocab_size": len(tokenizer)},
        "vision_config": TOWER | {"model_type": "pixtral", "image_size": 64, "patch_size": 16},
    }
    processor = {"image_processor_type": "PixtralImageProcessor", "patch_size": 16, "size": {"longest_edge": 64}}
    base = testing.save_checkpoint(tmp_path / "base", config, tokenizer, {"preprocessor_config.json": processor})
    quantized, dense = quantize(base, tmp_path, scheme)
    llm = start(model=quantized, skip_mm_profiling=False)
    assert len(quantized_layers(llm._engine._runner._shard.model.vision)) == 6
    prompts = [one | {"prompt": one["prompt"].replace("<image>", "[IMG]")} for one in mixed()]
    assert_same(run(llm, prompts), run(start(model=dense), prompts))
