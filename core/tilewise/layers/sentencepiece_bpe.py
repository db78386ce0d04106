"""A bare SentencePiece model, which some checkpoints wrap in code of their own, as a `tokenizers` tokenizer."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import TokenizersBackend
from transformers.tokenization_utils_base import generate_merges

from tilewise.contract.errors import CheckpointError

_SPACE = "▁"


def sentencepiece_tokenizer(folder: Path) -> Any:
    """From tokenizer.model and tokenizer_config.json. The caller must depend on sentencepiece and protobuf."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

    try:
        model = ModelProto.FromString((folder / "tokenizer.model").read_bytes())
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    except (DecodeError, OSError, ValueError) as error:
        raise CheckpointError(f"tokenizer.model or tokenizer_config.json in {folder} does not load: {error}") from error
    spec = model.normalizer_spec
    if model.trainer_spec.model_type != TrainerSpec.BPE or spec.precompiled_charsmap or spec.remove_extra_whitespaces:
        raise CheckpointError(f"tokenizer.model in {folder} must be a BPE model that does not normalise its text")
    # transformers' SentencePiece classes find added tokens in the raw text, whatever `normalized` says.
    listed = settings.get("added_tokens_decoder", {})
    added = {int(id_): AddedToken(**token | {"normalized": False}) for id_, token in listed.items()}
    backend = _vocabulary(model, added)
    _mark_spaces(backend, spec.add_dummy_prefix, settings)
    return TokenizersBackend(
        tokenizer_object=backend,
        add_bos_token=settings.get("add_bos_token", True),
        **{name: _text(settings.get(name)) for name in ("bos_token", "eos_token", "unk_token", "pad_token")},
    )


def _vocabulary(model: Any, added: dict[int, AddedToken]) -> Tokenizer:
    # An added token takes over its id, which may be a spare piece's: <|im_end|> is [UNUSED_TOKEN_145].
    names = {id_: piece.piece for id_, piece in enumerate(model.pieces)} | {id_: str(added[id_]) for id_ in added}
    own = [piece for id_, piece in enumerate(model.pieces) if id_ not in added]
    ids = {name: id_ for id_, name in names.items()}
    scores = {piece.piece: piece.score for piece in own if piece.type == piece.NORMAL}
    merges = generate_merges({piece: ids[piece] for piece in scores}, scores)
    trainer = model.trainer_spec
    backend = Tokenizer(
        models.BPE(ids, merges, unk_token=names[trainer.unk_id], fuse_unk=True, byte_fallback=trainer.byte_fallback)
    )
    whole = [AddedToken(piece.piece, normalized=False) for piece in own if piece.type == piece.USER_DEFINED]
    backend.add_tokens([*added.values(), *whole])
    return backend


def _mark_spaces(backend: Tokenizer, dummy_prefix: bool, settings: dict[str, Any]) -> None:
    """SentencePiece may put a space before each run of text. Llama's newer class puts one before the first only."""
    legacy = settings.get("legacy") is not False
    prefix = dummy_prefix if legacy else settings.get("add_prefix_space") is not False
    if prefix and legacy:
        backend.normalizer = normalizers.Prepend(_SPACE)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first" if prefix and not legacy else "never", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(left=int(prefix))]
    )


def _text(token: Any) -> str | None:
    return token["content"] if isinstance(token, dict) else token
