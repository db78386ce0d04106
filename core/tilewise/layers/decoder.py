"""The one decoder: Llama, Mistral, Qwen2, Qwen3, InternLM2 and Phi-3, told apart by their config."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import tilewise_kernels as kernels
from tilewise.contract.errors import CheckpointError
from tilewise.contract.spec import DecoderConfig
from tilewise.layers.basic import FusedLinear, GatedMLP, Linear, RMSNorm
from tilewise.layers.positions import position_frequencies
from tilewise.layers.sharding import Rank, Share, scaled


class ImageRows(NamedTuple):
    places: Tensor  # [rows], among a step's tokens
    values: Tensor  # [rows, DecoderConfig.row_width]


class Decoder(nn.Module):
    """Its parameters have the names and shapes of transformers' Llama. The loader keeps each layer's `share`."""

    frequencies: Tensor
    axes: Tensor

    def __init__(self, config: DecoderConfig, context: int, rank: Rank) -> None:
        super().__init__()
        self.embed_tokens = TokenEmbedding(config.vocabulary, config.width, rank)
        self.layers = nn.ModuleList(_Layer(config, index, rank) for index in range(config.layers))
        self.norm = RMSNorm(config.width, config.hf.rms_norm_eps)
        self.lm_head = Linear(config.width, config.vocabulary, bias=False)
        self.lm_head.share, self.rank, self.width = self.embed_tokens.share, rank, config.width
        with torch.device("cpu"):
            frequencies, self.rope_scale = _rope(config, context)
            self.register_buffer("frequencies", frequencies)
            self.register_buffer("axes", torch.tensor(config.rope_axes or [0]))

    def forward(
        self,
        ids: Tensor,  # [tokens]
        positions: Tensor,  # [tokens, axes]
        images: ImageRows | None,
        cache: kernels.KVCache,
        batch: kernels.PagedBatch,
    ) -> Tensor:  # [tokens, width]
        return self.transform(*self.embed(ids, positions, images), cache, batch, images)

    def embed(self, ids: Tensor, positions: Tensor, images: ImageRows | None) -> tuple[Tensor, kernels.Rotation]:
        x = self.rank.total(self.embed_tokens(ids))
        if images:
            x[images.places] = images.values[:, : self.width]
        return x, kernels.rotation(positions[:, self.axes] * self.frequencies, x.dtype, self.rope_scale)

    def later_rows(self, images: ImageRows | None) -> list[Tensor]:
        """What is added to the image tokens' states after each of the first layers."""
        return list(images.values.split(self.width, dim=1)[1:]) if images else []

    def transform(
        self,
        x: Tensor,
        rotation: kernels.Rotation,
        cache: kernels.KVCache,
        batch: kernels.PagedBatch,
        images: ImageRows | None = None,
    ) -> Tensor:
        early = self.later_rows(images)
        # A CPU adds a residual as its product ends. Triton adds it as the next norm begins, so an update waits.
        update, deferring = None, kernels.takes_triton(x.device)
        for layer in self.layers:
            if deferring:
                x, update = layer.deferred(x, update, rotation, cache, batch)  # type: ignore[operator]
            else:
                x = layer(x, rotation, cache, batch)
            if images and early:
                x.index_add_(0, images.places, early.pop(0))
        return x if update is None else x + update

    def logits(self, states: Tensor) -> Tensor:  # [rows, this rank's share of the vocabulary]
        return self.lm_head(self.norm(states))


class TokenEmbedding(nn.Module):
    """Gives zeros for the tokens that other ranks hold."""

    def __init__(self, vocabulary: int, width: int, rank: Rank) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocabulary, width))
        self.share, self._whole = Share(0, [rank.split(vocabulary)]), rank.count == 1

    def forward(self, ids: Tensor) -> Tensor:
        return self.look_up(ids, self.weight)

    def look_up(self, ids: Tensor, table: Tensor) -> Tensor:
        if self._whole:
            return F.embedding(ids, table)
        ids = ids - self.share.ranges[0].start
        held = ids.clamp(0, len(table) - 1)
        return F.embedding(held, table) * (held == ids)[:, None]


def _rope(config: DecoderConfig, context: int) -> tuple[Tensor, float]:
    rope = config.hf.rope_parameters
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise CheckpointError("the decoder has a partial_rotary_factor, which Tilewise does not support")
    if rope["rope_type"] == "default":
        return position_frequencies(rope["rope_theta"], config.head_dim // 2), 1.0
    if rope["rope_type"] not in ROPE_INIT_FUNCTIONS:
        raise CheckpointError(f"the RoPE type {rope['rope_type']!r} is not one of {', '.join(ROPE_INIT_FUNCTIONS)}")
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config.hf, seq_len=context)


class _Attention(nn.Module):
    def __init__(self, config: DecoderConfig, index: int, rank: Rank) -> None:
        super().__init__()
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv_proj = FusedLinear(config.width, parts, bias=config.qkv_bias)
        self.o_proj = Linear(queries, config.width, bias=config.output_bias)
        if config.qk_norm:
            self.q_norm = RMSNorm(config.head_dim, config.hf.rms_norm_eps)
            self.k_norm = RMSNorm(config.head_dim, config.hf.rms_norm_eps)
        self.qk_norm, self.head_dim, self.index = config.qk_norm, config.head_dim, index

        heads, kv_heads = rank.heads(config.heads, config.kv_heads)
        self.heads = (len(heads), len(kv_heads))
        self.qkv_proj.share = Share(0, [scaled(own, config.head_dim) for own in (heads, kv_heads, kv_heads)])
        self.o_proj.share = Share(1, [scaled(heads, config.head_dim)])

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        rotation: kernels.Rotation,
        cache: kernels.KVCache,
        batch: kernels.PagedBatch,
    ) -> Tensor:
        heads, kv_heads = self.heads
        qkv = self.qkv_proj(x).view(x.shape[0], -1, self.head_dim)
        qk, v = qkv.split_with_sizes((heads + kv_heads, kv_heads), 1)
        if self.qk_norm:
            qk = torch.cat([self.q_norm(qk[:, :heads]), self.k_norm(qk[:, heads:])], dim=1)
        attended = kernels.rotate_and_attend(qk, v, rotation, cache, self.index, batch)
        return self.o_proj(attended.flatten(1), residual=residual)


class _Layer(nn.Module):
    def __init__(self, config: DecoderConfig, index: int, rank: Rank) -> None:
        super().__init__()
        hf, self.rank = config.hf, rank
        self.input_layernorm = RMSNorm(config.width, hf.rms_norm_eps)
        self.self_attn = _Attention(config, index, rank)
        self.post_attention_layernorm = RMSNorm(config.width, hf.rms_norm_eps)
        self.mlp = GatedMLP(config.width, hf.intermediate_size, config.width, hf.hidden_act, bias=config.mlp_bias)
        inner = rank.split(hf.intermediate_size)
        self.mlp.gate_up_proj.share, self.mlp.down_proj.share = Share(0, [inner, inner]), Share(1, [inner])

    def forward(
        self, x: Tensor, rotation: kernels.Rotation, cache: kernels.KVCache, batch: kernels.PagedBatch
    ) -> Tensor:
        rank = self.rank
        x = rank.total(self.self_attn(self.input_layernorm(x), rank.once(x), rotation, cache, batch))
        return rank.total(self.mlp(self.post_attention_layernorm(x), rank.once(x)))

    def deferred(
        self,
        x: Tensor,
        update: Tensor | None,
        rotation: kernels.Rotation,
        cache: kernels.KVCache,
        batch: kernels.PagedBatch,
    ) -> tuple[Tensor, Tensor]:
        """As `forward`, with the input and the output each as two terms that are not yet added."""
        x, normed = _add_and_norm(self.input_layernorm, x, update)
        update = self.rank.total(self.self_attn(normed, None, rotation, cache, batch))
        x, normed = _add_and_norm(self.post_attention_layernorm, x, update)
        return x, self.rank.total(self.mlp(normed))


def _add_and_norm(norm: nn.Module, x: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
    if update is not None and isinstance(norm, RMSNorm):  # an adapter may have wrapped it
        return kernels.add_rms_norm(update, x, norm.weight, norm.eps)
    x = x if update is None else x + update
    return x, norm(x)
