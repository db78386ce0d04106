"""Small tokenizers that behave as the two common kinds do."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

_WORDS = ["Look", "at", "and", "What", "is", "this", "the", "image", "user", "assistant"]


def small_tokenizer(
    special_tokens: Sequence[str] = (),
    *,
    kind: Literal["bytes", "sentencepiece"] = "bytes",
    bos: str | None = None,
    eos: str = "</s>",
    add_bos: bool = False,
    named_tokens: Mapping[str, str] | None = None,
    chat_template: str | None = None,
) -> Any:
    """A transformers tokenizer of about 400 tokens, which encodes and decodes any text.

    `bytes` is byte-level BPE, as in Qwen and Llama 3. `sentencepiece` is Llama 2's: a space before the text, and bytes
    for unknown characters. `named_tokens` become attributes that processors read, such as `image_token`.
    """
    if add_bos and bos is None:
        raise ValueError("add_bos is set, but there is no bos; give the start token")
    backend = _byte_level() if kind == "bytes" else _sentencepiece()
    named = dict(named_tokens or {})
    unknown = None if kind == "bytes" else "<unk>"
    backend.add_special_tokens(list(filter(None, [unknown, bos, eos, *special_tokens, *named.values()])))
    if bos and add_bos:
        start = [(bos, backend.token_to_id(bos))]
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", f"{bos} $A {bos}:1 $B:1", start)
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        bos_token=bos,
        eos_token=eos,
        pad_token=eos,
        unk_token=unknown,
        chat_template=chat_template,
        extra_special_tokens=named or None,
    )


def _byte_level() -> Tokenizer:
    words = [*_WORDS, *(f"Ġ{word}" for word in _WORDS), "ĊĊ"]  # Ġ is a space and Ċ a new line
    backend = Tokenizer(models.BPE(*_merged(sorted(pre_tokenizers.ByteLevel.alphabet()), words)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece() -> Tokenizer:
    alphabet = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    vocabulary, merges = _merged(alphabet, [f"▁{word}" for word in _WORDS])
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return backend


def _merged(alphabet: Sequence[str], words: Sequence[str]) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """A vocabulary, and the merges that spell each word from left to right."""
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    return {token: id_ for id_, token in enumerate([*alphabet, *map("".join, merges)])}, merges
