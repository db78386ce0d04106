"""Small checkpoints in the authors' layout, with the real image geometry.

The numbers in golden/ come from these very files, so a change here needs new ones. NumPy's legacy generator gives
the same stream in every version.
"""

import json
import math
import zlib

import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

IMAGE_TOKENS = ["<img>", "</img>", "<IMG_CONTEXT>"]
CHATML = ["<|im_start|>", "<|im_end|>"]
WIDTH = 32

_TOWER = {"image_size": 448, "patch_size": 14, "intermediate_size": 24, "num_hidden_layers": 2}
VIT_300M = _TOWER | {
    "hidden_size": 16,
    "num_attention_heads": 1,
    "norm_type": "layer_norm",
    "qkv_bias": True,
    "qk_normalization": False,
}
VIT_6B = _TOWER | {"hidden_size": 24, "num_attention_heads": 3}  # its norms and biases are the defaults


def decoder(name, **settings):
    return {
        "architectures": [f"{name}ForCausalLM"],
        "model_type": name.lower(),
        "vocab_size": 320,
        "hidden_size": WIDTH,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 2,
    } | settings


INTERNLM2 = decoder("InternLM2", bias=False, rope_scaling={"type": "dynamic", "factor": 2.0})
PHI3 = decoder(
    "Phi3",
    rope_theta=1e4,
    max_position_embeddings=131072,
    original_max_position_embeddings=4096,
    sliding_window=262144,
    rope_scaling={"type": "su", "short_factor": [1.0, 1.1, 1.5, 2.0], "long_factor": [1.0, 4.0, 20.0, 60.0]},
)
QWEN2 = decoder("Qwen2", sliding_window=64, use_sliding_window=False)


def chat_model(tower, llm, template, **settings):
    return {
        "architectures": ["InternVLChatModel"],
        "model_type": "internvl_chat",
        "auto_map": {"AutoConfig": "modeling.Config", "AutoModel": "modeling.Model"},
        "vision_config": tower,
        "llm_config": llm,
        "template": template,
        "downsample_ratio": 0.5,
        "dynamic_image_size": True,
        "force_image_size": 448,
        "min_dynamic_patch": 1,
        "max_dynamic_patch": 12,
        "ps_version": "v2",
        "select_layer": -1,
        "use_thumbnail": True,
    } | settings


VARIANTS = {
    "internlm2": chat_model(VIT_300M, INTERNLM2, "internlm2-chat"),
    "llama3-6b": chat_model(VIT_6B, decoder("Llama", rope_theta=5e5), "internlm2-chat"),
    "phi3": chat_model(VIT_300M, PHI3, "phi3-chat"),
    "qwen2": chat_model(VIT_300M, QWEN2, "Hermes-2"),
    "qwen3": chat_model(VIT_300M, decoder("Qwen3", head_dim=16, tie_word_embeddings=True), "internvl2_5"),
    "internlm2-tuned": chat_model(
        VIT_300M,
        INTERNLM2 | {"bias": True},
        "internvl2_5",
        system_message='Say "{{ 1 }}" \\ 100%s\n😀',
        force_image_size=336,
        use_thumbnail=False,
        min_dynamic_patch=2,
        max_dynamic_patch=6,
        use_backbone_lora=2,
        use_llm_lora=4,
    ),
    "phi3-tuned": chat_model(VIT_300M, PHI3, "phi3-chat", dynamic_image_size=False, pad2square=True, use_llm_lora=2),
    "qwen2-6b-tuned": chat_model(
        VIT_6B, QWEN2, "internvl2_5", pad2square=True, ps_version="v1", select_layer=-2, use_llm_lora=2
    ),
}


def picture(width, height):
    """Blocks of random colours, which stay apart when they are shrunk."""
    blocks = np.random.RandomState(width + 7 * height).randint(0, 256, (height // 23 + 1, width // 23 + 1, 3))
    return Image.fromarray(blocks.astype(np.uint8)[np.arange(height) // 23][:, np.arange(width) // 23])


def write(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "modeling.py").write_text("raise SystemExit('code from the checkpoint was run')")
    save_file({name: _weight(name, shape) for name, shape in shapes(config).items()}, folder / "model.safetensors")
    kind = config["llm_config"]["model_type"]
    {"internlm2": write_internlm2, "phi3": write_phi3, "llama": _write_llama3}.get(kind, write_qwen)(folder)
    return folder


def _weight(name, shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)
    if len(shape) == 1:
        return 0.2 * values + (not name.endswith("bias"))
    return values if name.endswith("_embedding") else values / math.sqrt(math.prod(shape[1:]))


def shapes(config):
    """Each weight's name and shape."""
    vision, llm = config["vision_config"], config["llm_config"]
    merged, width = 4 * vision["hidden_size"], llm["hidden_size"]
    projector = _linear("0", merged) | _linear("1", width, merged) | _linear("3", width, width)
    return (
        _nested("vision_model", _tower_shapes(vision), config.get("use_backbone_lora"))
        | _nested("language_model", _decoder_shapes(llm), config.get("use_llm_lora"))
        | _nested("mlp1", projector, None)
    )


def _linear(name, *shape, bias=True):
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})


def _nested(model, own, rank):
    if not rank:
        return {f"{model}.{name}": shape for name, shape in own.items()}
    adapted = {}
    for name, shape in own.items():
        layer, _, kind = name.rpartition(".")
        matrix = own.get(f"{layer}.weight", ())
        if ".layers." in name and len(matrix) == 2:
            adapted[f"{layer}.base_layer.{kind}"] = shape
            adapted[f"{layer}.lora_A.default.weight"] = (rank, matrix[1])
            adapted[f"{layer}.lora_B.default.weight"] = (matrix[0], rank)
        else:
            adapted[name] = shape
    return _nested(f"{model}.base_model.model", adapted, None)


def _tower_shapes(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    layer = {"ls1": (width,), "ls2": (width,)}
    layer |= _linear("attn.qkv", 3 * width, width, bias=config.get("qkv_bias")) | _linear("attn.proj", width, width)
    layer |= _linear("mlp.fc1", inner, width) | _linear("mlp.fc2", width, inner)
    for norm in ["norm1", "norm2"] + ["attn.q_norm", "attn.k_norm"] * config.get("qk_normalization", True):
        layer |= _linear(norm, width, bias=config.get("norm_type") == "layer_norm")
    return {
        "embeddings.class_embedding": (1, 1, width),
        "embeddings.position_embedding": (1, 1 + (config["image_size"] // 14) ** 2, width),
        **_linear("embeddings.patch_embedding", width, 3, 14, 14),
        **_layers("encoder", layer, config),
    }


def _decoder_shapes(config):
    kind, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    q, kv, table = head * config["num_attention_heads"], head * config["num_key_value_heads"], config["vocab_size"]
    if kind == "internlm2":
        embedding, output, norms = "tok_embeddings", "output", ["attention_norm", "ffn_norm"]
        layer = _linear("attention.wqkv", q + 2 * kv, width, bias=config["bias"])
        layer |= _linear("attention.wo", width, q, bias=config["bias"])
        for name, shape in {"w1": (inner, width), "w2": (width, inner), "w3": (inner, width)}.items():
            layer[f"feed_forward.{name}.weight"] = shape
    else:
        embedding, output, norms = "embed_tokens", "lm_head", ["input_layernorm", "post_attention_layernorm"]
        layer = {"self_attn.o_proj.weight": (width, q), "mlp.down_proj.weight": (width, inner)}
        for name, rows in ({"qkv": q + 2 * kv} if kind == "phi3" else {"q": q, "k": kv, "v": kv}).items():
            layer |= _linear(f"self_attn.{name}_proj", rows, width, bias=kind == "qwen2")
        for name, rows in ({"gate_up": 2 * inner} if kind == "phi3" else {"gate": inner, "up": inner}).items():
            layer[f"mlp.{name}_proj.weight"] = (rows, width)
        if kind == "qwen3":
            layer |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    layer |= {f"{norm}.weight": (width,) for norm in norms}
    return {
        f"model.{embedding}.weight": (table, width),
        "model.norm.weight": (width,),
        **({} if config["tie_word_embeddings"] else {f"{output}.weight": (table, width)}),
        **_layers("model", layer, config),
    }


def _layers(model, layer, config):
    count = config["num_hidden_layers"]
    return {f"{model}.layers.{index}.{name}": shape for index in range(count) for name, shape in layer.items()}


_PIECES = ["▁▁", "▁t", "he", "▁the", "er", "us", "user", "is", "▁is", "你是", "▁▁▁▁", *"▁theursi你是"]
_BASE = 3 + 256 + len(_PIECES)


def write_internlm2(folder):
    """Its turn markers take over the ids of spare pieces, and its image tokens lie beyond the model's."""
    _write_sentencepiece(folder, ["……", "[UNUSED_TOKEN_0]", "[UNUSED_TOKEN_1]"], dummy_prefix=False)
    added = dict(enumerate([*CHATML, *IMAGE_TOKENS], _BASE + 1))
    code = {"AutoTokenizer": ["modeling.Tokenizer", None]}
    _write_settings(folder, "InternLM2Tokenizer", _CONTROLS | added, auto_map=code, **_NAMED)


def write_phi3(folder, **settings):
    _write_sentencepiece(folder, [], dummy_prefix=True)
    turns = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
    added = _CONTROLS | dict(enumerate([*turns, *IMAGE_TOKENS], _BASE))
    _write_settings(folder, "LlamaTokenizer", added, stripping=turns, **_NAMED | {"legacy": False} | settings)


_CONTROLS = {0: "<unk>", 1: "<s>", 2: "</s>"}
_NAMED = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}


def _write_sentencepiece(folder, spare, dummy_prefix):
    model, kinds = ModelProto(), ModelProto.SentencePiece
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = TrainerSpec.BPE, True
    model.normalizer_spec.add_dummy_prefix, model.normalizer_spec.remove_extra_whitespaces = dummy_prefix, False
    for id_, piece in _CONTROLS.items():
        model.pieces.add(piece=piece, type=kinds.CONTROL if id_ else kinds.UNKNOWN)
    for byte in range(256):
        model.pieces.add(piece=f"<0x{byte:02X}>", type=kinds.BYTE)
    for rank, piece in enumerate(_PIECES):
        model.pieces.add(piece=piece, score=-rank)
    for piece in spare:
        model.pieces.add(piece=piece, type=kinds.USER_DEFINED)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())


_MERGES = [("h", "e"), ("Ġ", "t"), ("Ġt", "he"), ("Ċ", "Ċ")]
_VOCABULARY = {
    piece: id_ for id_, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)])
}


def write_qwen(folder, **settings):
    """vocab.json and merges.txt, with no tokenizer.json."""
    (folder / "vocab.json").write_text(json.dumps(_VOCABULARY))
    (folder / "merges.txt").write_bytes("\n".join(["#version: 0.2", *map(" ".join, _MERGES), ""]).encode())
    added = dict(enumerate(["<|endoftext|>", *CHATML, *IMAGE_TOKENS], len(_VOCABULARY)))
    _write_settings(folder, "Qwen2Tokenizer", added, eos_token="<|endoftext|>", **settings)


def _write_llama3(folder):
    start, end = "<|begin_of_text|>", "<|end_of_text|>"
    added = dict(enumerate([start, end, *CHATML, *IMAGE_TOKENS], len(_VOCABULARY)))
    tokenizer = Tokenizer(models.BPE(_VOCABULARY, _MERGES))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(added.values()))
    tokenizer.post_processor = processors.TemplateProcessing(f"{start} $A", special_tokens=[(start, min(added))])
    tokenizer.save(str(folder / "tokenizer.json"))
    _write_settings(folder, "PreTrainedTokenizerFast", added, bos_token=start, eos_token=end)


def _write_settings(folder, tokenizer_class, added, stripping=(), **settings):
    flags = {"special": True, "normalized": False, "lstrip": False, "single_word": False}
    settings |= {
        "tokenizer_class": tokenizer_class,
        "added_tokens_decoder": {id_: {"content": t, "rstrip": t in stripping, **flags} for id_, t in added.items()},
        "chat_template": "the language model's own template {{ messages }}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
