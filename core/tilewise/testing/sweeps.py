"""Plans against the reference's token counts, on many sizes and with no weights."""

import random
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from tilewise.contract import Size
from tilewise.intake.tokenizer import PLACEHOLDER
from tilewise.testing.cases import Case
from tilewise.testing.law import Law
from tilewise.testing.reference import ReferenceFailed, TransformersReference, prepare
from tilewise.testing.subject import Subject
from tilewise.testing.verdicts import NotChecked, expect_same, expect_same_tokens

Counter = Callable[[Size, Mapping[str, Any]], int | Sequence[int] | None]
"""The tokens that replace a lone image's placeholder, or their number. None where the reference fails."""

_FIXED = [(1, 1), (1, 5000), (1, 100_000), (690, 15_420), (8000, 6000), (4096, 4096)]
_SPOT_CHECKS = 2


def sweep(subject: Subject, sizes: int = 200, counter: Counter | None = None) -> int:
    """Tries that many sizes under each option set. Returns how many were compared, or raises `LawBroken`.

    Without a `counter`, the reference's processor does the counting. transformers' forecast stands in for that slow
    work only where it agrees with the plan, and only after it has proved right on real images.
    """
    __tracebackhide__ = True
    reference = subject.reference
    if counter is None and reference is None:
        raise NotChecked(f"there is no reference for {subject.checkpoint.name}")
    confirmed: list[Mapping[str, Any]] = []

    def check(subject: Subject, case: Case) -> None:
        [size], [plan] = case.sizes, subject.plans(case)
        if counter is not None:
            return _expect_counted(plan.tokens, counter(size, case.options))
        assert reference is not None
        estimate = reference.estimate(size, case.options) if isinstance(reference, TransformersReference) else None
        foreseen = estimate in (plan.rows, len(plan.tokens))
        if not foreseen or confirmed.count(case.options) < _SPOT_CHECKS:
            tokens = list(prepare(reference, case).tokens)
            expect_same_tokens(_prompt(subject, case, plan.tokens), tokens, "the reference has")
            confirmed.extend([case.options] * foreseen)
        return None

    cases = [Case(size, options=each) for each in subject.options for size in hard_sizes(subject, each, sizes)]
    return Law("sweep", check)(subject, *cases)


def hard_sizes(subject: Subject, options: Mapping[str, Any], number: int) -> list[Size]:
    """Always the same: both sides of points where the plan changes, whole tiles, simple ratios and extremes."""
    draw = random.Random(0)

    def side(longest: int) -> int:
        return round(longest ** draw.random())

    def shape(size: Size) -> object:
        try:
            [plan] = subject.plans(Case(size, options=options))
        except Exception:
            return None  # the edge of a failure is a boundary too, and the law reports what lies beyond it
        return plan.tiles, len(plan.tokens)

    def boundary() -> list[tuple[int, int]]:
        start, height = draw.randint(1, 2500), draw.randint(1, 2500)
        first = shape(Size(start, height))
        past = bisect_left(range(2 * start + 64), True, lo=start, key=lambda x: shape(Size(x, height)) != first)
        return [(past - 1, height), (past, height)]

    def drawn() -> Iterator[tuple[int, int]]:
        while True:
            yield from boundary()
            tile = draw.choice([14, 16, 28, 224, 336, 364, 384, 448, 512])
            yield tile * draw.randint(1, 9) + draw.randint(-1, 1), tile * draw.randint(1, 6) + draw.randint(-1, 1)
            unit = draw.randint(2, 500)
            yield unit * draw.randint(1, 12) + draw.randint(-1, 1), unit * draw.randint(1, 6)
            yield side(8000), side(8000)
            yield side(100_000), side(64)

    def distinct(sizes: Iterator[tuple[int, int]]) -> Iterator[Size]:
        seen: set[Size] = set()
        for width, height in sizes:
            pair = {Size(width, height), Size(height, width)} - seen
            seen |= pair
            yield from sorted(pair)

    endless = drawn()
    return list(islice(distinct(chain(islice(endless, 2), _FIXED, endless)), number))


def _expect_counted(ours: Sequence[int], theirs: int | Sequence[int] | None) -> None:
    if theirs is None:
        raise ReferenceFailed("no count")
    if isinstance(theirs, Sequence):
        expect_same_tokens(ours, theirs, "the reference has")
    else:
        expect_same(len(ours), theirs, "the number of tokens", "the reference has")


def _prompt(subject: Subject, case: Case, image: Sequence[int]) -> list[int]:
    marked = subject.tokenizer.encode(case.text(subject.spec.processor.placeholder))
    at = marked.index(PLACEHOLDER)
    return [*marked[:at], *image, *marked[at + 1 :]]
