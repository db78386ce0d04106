"""Guessing the next tokens from text that repeats. A guess is kept only if it is the very token that is drawn."""

_MATCH = 3  # tokens that must repeat; shorter matches are wrong too often to pay for their rows


class Drafter:
    def __init__(self, most: int) -> None:
        self._most = most
        self._length = max(1, most // 2)  # grows while guesses are right and shrinks when they are wrong
        self._continuations: dict[tuple[int, ...], int] = {}  # n-gram -> where its latest earlier continuation is
        self._indexed = _MATCH
        self._last: tuple[int, list[int]] = (0, [])

    def draft(self, tokens: list[int]) -> list[int]:
        at, guessed = self._last
        if guessed and len(tokens) > at:
            right = tokens[at : at + len(guessed)] == guessed
            self._length = min(self._most, 2 * self._length) if right else max(1, self._length // 2)
        for end in range(self._indexed, len(tokens)):
            self._continuations[tuple(tokens[end - _MATCH : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        start = self._continuations.get(tuple(tokens[-_MATCH:]), len(tokens))
        self._last = (len(tokens), tokens[start : start + self._length])
        return self._last[1]
