"""The one decoder: Llama, Mistral, Qwen2, Qwen3, InternLM2 and Phi-3, told apart by their config."""

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import tilewise_kernels as kernels
from tilewise.contract.errors import CheckpointError
from tilewise.contract.spec import DecoderConfig
from tilewise.layers.basic import FusedLinear, GatedMLP, Linear, RMSNorm


class Decoder(nn.Module):
    """Its parameters have the names of transformers' Llama."""

    def __init__(self, config: DecoderConfig, context: int) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(config.vocabulary, config.width))
        self.layers = nn.ModuleList(_Layer(config, index) for index in range(config.layers))
        self.norm = RMSNorm(config.width, config.hf.rms_norm_eps)
        self.lm_head = Linear(config.width, config.vocabulary, bias=False)
        with torch.device("cpu"):
            self.frequencies, self.rope_scale = _rope(config, context)

    def forward(
        self,
        x: Tensor,  # [tokens, width]
        positions: Tensor,  # [tokens], on the host
        cache: kernels.KVCache,
        batch: kernels.PagedBatch,
    ) -> Tensor:  # [tokens, width]
        angles = positions[:, None] * self.frequencies
        rotation = kernels.rotation(angles.to(x.device), x.dtype, self.rope_scale)
        for layer in self.layers:
            x = layer(x, rotation, cache, batch)
        return x

    def logits(self, states: Tensor) -> Tensor:  # float32 [rows, vocabulary]
        return self.lm_head(self.norm(states)).float()


def _rope(config: DecoderConfig, context: int) -> tuple[Tensor, float]:
    rope = config.hf.rope_parameters
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise CheckpointError("the decoder has a partial_rotary_factor, which Tilewise does not support")
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, config.head_dim, 2) / config.head_dim), 1.0
    if rope["rope_type"] not in ROPE_INIT_FUNCTIONS:
        raise CheckpointError(f"the RoPE type {rope['rope_type']!r} is not one of {', '.join(ROPE_INIT_FUNCTIONS)}")
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config.hf, seq_len=context)


class _Attention(nn.Module):
    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv_proj = FusedLinear(config.width, parts, bias=config.qkv_bias)
        self.o_proj = Linear(queries, config.width, bias=config.output_bias)
        if config.qk_norm:
            self.q_norm = RMSNorm(config.head_dim, config.hf.rms_norm_eps)
            self.k_norm = RMSNorm(config.head_dim, config.hf.rms_norm_eps)
        self.qk_norm, self.head_dim, self.index = config.qk_norm, config.head_dim, index
        self.heads = (config.heads, config.kv_heads)

    def forward(
        self, x: Tensor, residual: Tensor, rotation: kernels.Rotation, cache: kernels.KVCache, batch: kernels.PagedBatch
    ) -> Tensor:
        heads, kv_heads = self.heads
        qk, v = self.qkv_proj(x).view(x.shape[0], -1, self.head_dim).split_with_sizes((heads + kv_heads, kv_heads), 1)
        if self.qk_norm:
            qk = torch.cat([self.q_norm(qk[:, :heads]), self.k_norm(qk[:, heads:])], dim=1)
        q, k = kernels.rotate(qk, rotation).split_with_sizes(self.heads, 1)
        return self.o_proj(kernels.paged_attention(q, k, v, cache, self.index, batch).flatten(1), residual=residual)


class _Layer(nn.Module):
    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        hf = config.hf
        self.input_layernorm = RMSNorm(config.width, hf.rms_norm_eps)
        self.self_attn = _Attention(config, index)
        self.post_attention_layernorm = RMSNorm(config.width, hf.rms_norm_eps)
        self.mlp = GatedMLP(config.width, hf.intermediate_size, config.width, hf.hidden_act, bias=config.mlp_bias)

    def forward(
        self, x: Tensor, rotation: kernels.Rotation, cache: kernels.KVCache, batch: kernels.PagedBatch
    ) -> Tensor:
        x = self.self_attn(self.input_layernorm(x), x, rotation, cache, batch)
        return self.mlp(self.post_attention_layernorm(x), residual=x)
