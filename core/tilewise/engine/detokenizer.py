"""Tokens to text, as they arrive."""

from collections.abc import Sequence

from tilewise.intake.tokenizer import PromptTokenizer
from tilewise.sampling_params import SamplingParams

_CONTEXT = 6  # prompt tokens that decide how the first new token is spaced


class Detokenizer:
    """Releases text that can no longer change: never part of a character, and never part of a stop string."""

    def __init__(self, tokenizer: PromptTokenizer, prompt: Sequence[int], params: SamplingParams) -> None:
        self._tokenizer, self._params = tokenizer, params
        # A token's text depends on its neighbours, so it is decoded behind the last ones that were read.
        # They must not begin in the middle of a character, which would spoil a whole run of byte tokens.
        tails = (list(prompt[-length:]) for length in range(_CONTEXT, _CONTEXT + 4))
        self._window = next((tail for tail in tails if not self._decode(tail).startswith("\ufffd")), list(prompt[-1:]))
        self._read = len(self._window)
        self._read_text = self._decode(self._window)
        self._text = ""  # read, but not yet released
        self._hold = max(map(len, params.stop), default=1) - 1

    def add(self, token: int, *, may_stop: bool) -> str | None:
        """Returns the stop string that this token completes, if any."""
        if not self._tokenizer.has_text(token, skip_special_tokens=self._params.skip_special_tokens):
            return None
        self._window.append(token)
        whole = self._decode(self._window)
        new, searched = self._unread(whole), len(self._text)
        # U+FFFD at the end may be the first bytes of a character, but a stop string may end before it.
        settled = new.rstrip("\ufffd")
        if may_stop and (stop := self._cut_at_stop(self._text + settled, searched)):
            del self._window[self._read :]
            return stop
        if new and (settled == new or len(self._window) - self._read > 64):
            self._text += new
            del self._window[: self._read]
            self._read, self._read_text = len(self._window), self._decode(self._window)
        return None

    def release(self, *, final: bool) -> str:
        if final:
            self._text += self._unread(self._decode(self._window))
        cut = len(self._text) if final else max(0, len(self._text) - self._hold)
        released, self._text = self._text[:cut], self._text[cut:]
        return released

    def _unread(self, whole: str) -> str:
        if whole.startswith(self._read_text):
            return whole[len(self._read_text) :]
        return self._decode(self._window[self._read :])  # a stray byte has spoilt the run of bytes before it

    def _cut_at_stop(self, text: str, searched: int) -> str | None:
        found = [
            (at, stop) for stop in self._params.stop if (at := text.find(stop, max(0, searched - len(stop) + 1))) >= 0
        ]
        if not found:
            return None
        at, stop = min(found)
        self._text = text[: at + len(stop) if self._params.include_stop_str_in_output else at]
        return stop

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=self._params.skip_special_tokens)
