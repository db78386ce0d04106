"""A published config, made narrow and shallow."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

_DECODERS = ("text_config", "llm_config")
_TOWERS = ("vision_config", "vision_encoder")
_SYNONYMS = {
    "hidden_size": ("dim", "embed_dim"),
    "intermediate_size": ("hidden_dim",),
    "num_hidden_layers": ("n_layers", "depth"),
    "num_attention_heads": ("n_heads", "num_heads"),
    "num_key_value_heads": ("n_kv_heads",),
}
_HEADS = 4
_ROPE_BASE = 100.0  # with a published one, the slower frequencies hardly turn, and a wrong axis for them goes unseen


def shrink(
    config: Mapping[str, Any],
    tokenizer: Any,
    *,
    width: int = 64,
    layers: int = 2,
    vision_width: int = 32,
    vision_layers: int = 2,
) -> dict[str, Any]:
    """A copy with the same image geometry, and the tokenizer's size and start, end and padding ids.

    The ids of a family's own tokens, such as `image_token_id`, are the caller's to set, and so are lists of layers.
    """
    small = deepcopy(dict(config))
    decoder = next((small[name] for name in _DECODERS if name in small), small)
    _shrink_decoder(decoder, width, layers)
    for tower in (small[name] for name in _TOWERS if name in small):
        _resize(tower, vision_width, vision_layers, heads=2)
        _replace(tower, head_dim=vision_width // 2, out_hidden_size=width)
        if "embed_dim" in tower:  # beside it, this is the width of the rows
            _replace(tower, hidden_size=width)

    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    vocabulary = len(tokenizer) + 8  # published models have more ids than their tokenizers, too
    _replace(small, hidden_size=width, vocab_size=vocabulary, **ids)
    decoder.update(ids, vocab_size=vocabulary)
    return small


def _shrink_decoder(decoder: dict[str, Any], width: int, layers: int) -> None:
    """Keeps what is unusual: shared key heads, and heads that do not add up to the width."""
    heads = decoder.get(_name(decoder, "num_attention_heads"))
    shared = decoder.get(_name(decoder, "num_key_value_heads")) != heads or heads is None
    head_dim = width // _HEADS
    if decoder.get("head_dim") and decoder["head_dim"] * (heads or 0) != decoder.get(_name(decoder, "hidden_size")):
        head_dim = head_dim * 3 // 2
    _resize(decoder, width, layers, _HEADS)
    decoder[_name(decoder, "num_key_value_heads")] = _HEADS // 2 if shared else _HEADS
    _replace(decoder, head_dim=head_dim, max_window_layers=layers)
    _replace(decoder, layer_types=(decoder.get("layer_types") or [])[:layers])
    rope = decoder.get("rope_parameters") or decoder.get("rope_scaling") or {}
    for name in rope.keys() & {"short_factor", "long_factor"}:
        rope[name] = rope[name][: head_dim // 2]
    if sections := rope.get("mrope_section"):
        rest = [max(1, section * head_dim // 2 // sum(sections)) for section in sections[1:]]
        rope["mrope_section"] = [head_dim // 2 - sum(rest), *rest]
        (rope if "rope_theta" in rope else decoder)["rope_theta"] = _ROPE_BASE


def _resize(part: dict[str, Any], width: int, layers: int, heads: int) -> None:
    """Sets absent fields too, because published configs omit those that equal a default."""
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    part.update({_name(part, name): size for name, size in (sizes | {"num_attention_heads": heads}).items()})


def _name(part: Mapping[str, Any], name: str) -> str:
    return next((synonym for synonym in _SYNONYMS[name] if synonym in part), name)


def _replace(part: dict[str, Any], **values: object) -> None:
    part.update({name: value for name, value in values.items() if part.get(name) is not None})
