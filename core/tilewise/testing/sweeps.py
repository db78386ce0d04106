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
from tilewise.testing.reference import Reference, ReferenceFailed, TransformersReference, prepare
from tilewise.testing.subject import Subject
from tilewise.testing.verdicts import expect_same, expect_same_tokens

Counter = Callable[[Size, Mapping[str, Any]], int | Sequence[int] | None]
"""The tokens that replace a lone image's placeholder, or their number. None where the reference fails."""

_FIXED = [(1, 1), (1, 5000), (1, 100_000), (690, 15_420), (8000, 6000), (4096, 4096)]
_SPOT_CHECKS = 6  # and one more for every hundred sizes


def sweep(subject: Subject, sizes: int | None = None, counter: Counter | None = None) -> int:
    """Tries that many sizes under each option set, by default 100 for each of the subject's examples.

    Without a `counter`, the reference counts. Returns how many sizes were compared, or raises `LawBroken`.
    """
    __tracebackhide__ = True
    number = 100 * subject.examples if sizes is None else sizes
    if number < 1:
        raise ValueError(f"a sweep of {number} sizes compares nothing; ask for at least one")

    def check(subject: Subject, case: Case) -> None:
        assert counter is not None
        [size], [plan] = case.sizes, subject.plans(case)
        if (theirs := counter(size, case.options)) is None:
            raise ReferenceFailed("no count")
        if isinstance(theirs, Sequence):
            expect_same_tokens(plan.tokens, theirs, "the reference has")
        else:
            expect_same(len(plan.tokens), theirs, "the number of tokens", "the reference has")

    compared = 0
    for options in subject.options:
        law = Law("sweep", check if counter else _AgainstReference(subject.needed_reference(), number))
        compared += law(subject, *(Case(size, options=options) for size in hard_sizes(subject, options, number)))
    return compared


class _AgainstReference:
    """transformers' forecast saves running its processor, but only where it agrees with the plan.

    Some processors forecast an image's rows and others all its tokens. The first run that confirms one tells which.
    A count says nothing of order, so the processor also runs on the first few plans whose tokens are new.
    """

    def __init__(self, reference: Reference, sizes: int) -> None:
        self._reference = reference
        self._forecast_of: str | None = None
        self._spot_checks = _SPOT_CHECKS + sizes // 100
        self._confirmed: set[tuple[int, ...]] = set()

    def __call__(self, subject: Subject, case: Case) -> None:
        reference, [size], [plan] = self._reference, case.sizes, subject.plans(case)
        marked = subject.tokenizer.encode(case.text(subject.spec.processor.placeholder))
        ours = [token for each in marked for token in (plan.tokens if each == PLACEHOLDER else [each])]
        if not isinstance(reference, TransformersReference):
            expect_same_tokens(ours, prepare(reference, case).tokens, "the reference has")
            return
        forecast = reference.estimate(size, case.options)
        agreeing = [
            name for name, count in {"tokens": len(plan.tokens), "rows": plan.rows}.items() if count == forecast
        ]
        new = plan.tokens not in self._confirmed and len(self._confirmed) < self._spot_checks
        if new or self._forecast_of not in agreeing:
            expect_same_tokens(ours, reference.prompt_tokens(case), "the reference has")
            self._confirmed.add(plan.tokens)
            self._forecast_of = self._forecast_of or next(iter(agreeing), None)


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
