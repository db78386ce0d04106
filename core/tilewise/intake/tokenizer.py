"""Text to tokens, with a way to keep users' text from becoming control tokens."""

import re
import secrets
from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tilewise.contract.errors import InputError

PLACEHOLDER = -1  # stands for an image among token ids
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class PromptTokenizer:
    """A private copy of the model's tokenizer, which knows control tokens only by secret aliases.

    `encode` swaps each control token for its alias, except those that `escape` has broken with a secret mark. The
    whole prompt is still encoded at once, so the text around control tokens gets the reference's ids.
    """

    def __init__(self, hf_tokenizer: Any, placeholder: str) -> None:
        self._backend = Tokenizer.from_str(hf_tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._start_token: str | None = hf_tokenizer.bos_token
        self.placeholder_ids: list[int] = self._backend.encode(placeholder, add_special_tokens=False).ids

        self._added = self._backend.get_added_tokens_decoder()
        controls = {token.content: (token, id_) for id_, token in self._added.items() if token.special}
        plain = AddedToken(placeholder, normalized=False)
        controls[placeholder] = (controls[placeholder][0] if placeholder in controls else plain, PLACEHOLDER)

        self._mark = f"\ue000{secrets.randbits(96)}\ue001"
        self._aliases = {text: f"\ue002{secrets.randbits(96)}\ue003" for text in controls}
        self._backend.add_tokens(
            [
                AddedToken(self._aliases[text], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
                for text, (token, _) in controls.items()
            ]
        )
        self._backend.encode_special_tokens = True
        self._real_ids = {self._backend.token_to_id(self._aliases[text]): id_ for text, (_, id_) in controls.items()}
        self._control = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))))
        self._beginnings = {text[:length] for text in controls for length in range(1, len(text))}
        self._longest = max(map(len, controls))

    def escape(self, text: str) -> str:
        """Text that `encode` takes as text, even when a template joins it to more."""
        tail = text.rstrip()
        for start in range(max(0, len(tail) - self._longest), len(tail)):
            if tail[start:] in self._beginnings:
                text = text[: start + 1] + self._mark + text[start + 1 :]
                break
        return self._control.sub(lambda match: match[0][0] + self._mark + self.escape(match[0][1:]), text)

    def unescape(self, text: str) -> str:
        return text.replace(self._mark, "")

    def encode(self, text: str) -> list[int]:
        """Adds the start token if the model has one and the text lacks it."""
        started = bool(self._start_token and text.startswith(self._start_token))
        aliased = self.unescape(self._control.sub(lambda match: self._aliases[match[0]], text))
        try:
            aliased.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text holds {aliased[error.start]!r}, which is half of a character") from None
        # Unlike `encode`, this releases the GIL.
        [encoding] = self._backend.encode_batch_fast([aliased], add_special_tokens=not started)
        return [self._real_ids.get(id_, id_) for id_ in encoding.ids]

    def spellings(self, word: str) -> set[tuple[int, ...]]:
        """A word's tokens at the start of a text and after a space, and the control token that it names."""
        encodings = self._backend.encode_batch_fast([word.lstrip(), f" {word.lstrip()}"], add_special_tokens=False)
        id_ = self._backend.token_to_id(word.strip())
        named: set[tuple[int, ...]] = {(id_,)} if id_ in self._added else set()
        return named | {tuple(encoding.ids) for encoding in encodings if encoding.ids}

    def has_text(self, id_: int, *, skip_special_tokens: bool) -> bool:
        if id_ in self._added:
            return not (skip_special_tokens and self._added[id_].special)
        return id_ not in self._real_ids and self._backend.id_to_token(id_) is not None

    def token_bytes(self, id_: int) -> bytes:
        """The UTF-8 of a token, which may be part of a character."""
        piece = None if id_ in self._real_ids else self._backend.id_to_token(id_)
        if piece is None or id_ in self._added:
            return (piece or "").encode()
        if isinstance(self._backend.decoder, decoders.ByteLevel):
            return bytes(_BYTE_OF[character] for character in piece)
        byte = re.fullmatch(r"<0x(..)>", piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace("\u2581", " ").encode()

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """A model's vocabulary may be padded beyond its tokenizer's. Those ids have no text."""
        return self._backend.decode([id_ for id_ in ids if id_ not in self._real_ids], skip_special_tokens)
