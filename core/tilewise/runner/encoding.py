"""Encoding tiles over several steps, a few of the tower's layers in each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tilewise.contract.jagged import Jagged
from tilewise.layers.vit import Run, ViT


class Part(NamedTuple):
    """One of the steps of an encoding."""

    number: int = 1
    of: int = 1


WHOLE = Part()


class _Paused(BaseException):
    """It unwinds a plugin's `encode`, whatever errors that handles."""


class Encoding:
    """A plugin needs no code for parts, so long as its `encode` has no side effects.

    That is left once its tower has begun. In the last part it is called anew, and the tower goes on from where
    it stands. A plugin that runs no `ViT` does all its work in the first part.
    """

    def __init__(self, encode: Callable[[], Jagged], towers: Sequence[ViT], parts: int) -> None:
        self._encode, self._towers, self._left = encode, towers, parts
        self._begun: Iterator[list[Jagged]] | None = None
        self._features: Jagged | None = None

    def advance(self) -> Jagged | None:
        """Does one part. The last gives the features."""
        self._left -= 1
        if self._begun and self._left:
            next(self._begun)
        elif self._features is None:
            try:
                self._lend(self._drive)
                with suppress(_Paused):
                    self._features = self._encode()
            finally:
                self._lend(None)
        return None if self._left else self._features

    def _lend(self, driver: Callable[[Run], list[Jagged]] | None) -> None:
        for tower in self._towers:
            tower.driver = driver

    def _drive(self, run: Run) -> list[Jagged]:
        if self._left:
            self._begun = run(self._left + 1)
            next(self._begun)
            raise _Paused
        rest, self._begun = self._begun or run(1), None
        return next(rest)
