"""Trying a statement on cases, and narrowing a failure down."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from tilewise.contract import CheckpointError
from tilewise.testing.cases import Case
from tilewise.testing.reference import ReferenceFailed
from tilewise.testing.strategies import drawn_cases
from tilewise.testing.subject import Subject
from tilewise.testing.verdicts import LawBroken, NotChecked

_NARROWING_SECONDS = 120  # on a large model each try takes seconds

Check = Callable[[Subject, Case], None]
Cases = Callable[[Subject, str], Iterable[Case]]


def usual_cases(subject: Subject, law: str) -> Iterable[Case]:
    return drawn_cases(subject, law, subject.examples)


@dataclass(frozen=True, repr=False)
class Law:
    name: str
    check: Check
    cases: Cases = usual_cases

    @property
    def __name__(self) -> str:
        """pytest names a parameter by this."""
        return self.name

    def __repr__(self) -> str:
        return self.name

    def __call__(self, subject: Subject, *cases: Case) -> int:
        """Checks the given cases, or else its own. Returns how many it checked, or raises `LawBroken`."""
        __tracebackhide__ = True
        checked, excuse = 0, ""
        for case in cases or self.cases(subject, self.name):
            try:
                self.check(subject, case)
                checked += 1
            except ReferenceFailed as failure:
                excuse = f"on {case} with {failure}"
            except (NotChecked, CheckpointError):
                raise
            except Exception as error:
                case, cause = self._smallest(subject, case, error)
                told = cause if isinstance(cause, LawBroken) else f"{type(cause).__name__}: {cause}"
                raise LawBroken(f"{self.name} is broken by {case}: {told}") from cause
        if not checked:
            raise LawBroken(f"{self.name} compared nothing: the reference failed on every case, last {excuse}")
        return checked

    def _smallest(self, subject: Subject, case: Case, error: Exception) -> tuple[Case, Exception]:
        """Drops images, then bisects each side. Hypothesis's shrinker would run the model hundreds of times."""
        found, deadline = (case, error), time.monotonic() + _NARROWING_SECONDS

        def breaks(candidate: Case) -> bool:
            nonlocal found
            if time.monotonic() > deadline:
                return False
            try:
                self.check(subject, candidate)
            except Exception as other:
                if type(other) is type(error):
                    found = candidate, other
            return found[0] is candidate

        def breaks_at(index: int, side: str, length: int) -> bool:
            sizes = list(found[0].sizes)
            sizes[index] = sizes[index]._replace(**{side: length})
            return breaks(case.with_sizes(sizes))

        while any(map(breaks, found[0].parts())):
            pass
        for index in range(len(found[0].sizes)):
            sizes = found[0].sizes
            if breaks(case.with_sizes([*sizes[:index], (1, 1), *sizes[index + 1 :]])):
                continue
            # The long side goes first, so that the image does not grow thinner than a reference can bear.
            for side, length in sorted(sizes[index]._asdict().items(), key=lambda item: -item[1]):
                bisect_left(range(length), True, lo=1, key=partial(breaks_at, index, side))
        return found


def law(cases: Cases = usual_cases) -> Callable[[Check], Law]:
    """Makes a law of a function that checks one case."""
    return lambda check: Law(check.__name__, check, cases)
