"""Drawing cases with Hypothesis."""

from collections.abc import Iterator
from functools import cache
from itertools import cycle, islice

import hypothesis
from hypothesis import strategies as st

from tilewise.contract import Size
from tilewise.testing.cases import Case
from tilewise.testing.subject import Subject

_CANDIDATES = 12  # for each case, to find one within the budget
_TOKENS = 4096  # a reference may hold a mask of this many squared


def _turned(size: tuple[int, int], turn: bool) -> Size:
    return Size(*(reversed(size) if turn else size))


def _either_way(long: st.SearchStrategy[int], short: st.SearchStrategy[int]) -> st.SearchStrategy[Size]:
    return st.builds(_turned, st.tuples(long, short), st.booleans())


_near_tile_edge = st.builds(
    lambda tile, count, offset: tile * count + offset,
    st.sampled_from([224, 336, 364, 384, 448, 512]),
    st.integers(1, 3),
    st.integers(-1, 1),
)
_wide = st.builds(lambda width, share: Size(width, width * share // 100), st.integers(450, 1300), st.integers(20, 80))
_tall = _wide.map(lambda size: _turned(size, True))
# No side exceeds 2500 pixels nor 64 times the other, because references take gigabytes for longer images.
_SIZES = st.one_of(
    _either_way(st.integers(100, 1600), st.integers(100, 1200)),
    _either_way(_near_tile_edge, _near_tile_edge),
    _either_way(st.integers(1, 64), st.integers(1, 64)),
    _either_way(st.integers(800, 2500), st.integers(40, 200)),
)
_PROMPTS = {
    "pair": st.tuples(_wide, _tall).flatmap(st.permutations),
    "one": st.tuples(st.one_of(_wide, _tall)),
    "any": st.lists(_SIZES, min_size=1, max_size=4),
}


def drawn_cases(subject: Subject, law: str, number: int) -> Iterator[Case]:
    """Even two cases hold a wide and a tall image together, and one alone. Every option set gets a case."""
    number = max(number, len(subject.options))
    kinds = ["pair", "one", *["any"] * number][:number]
    for index, (kind, options) in enumerate(zip(kinds, cycle(subject.options))):
        pool = _pool(kind, law, _CANDIDATES * kinds.count(kind))
        start = _CANDIDATES * kinds[:index].count(kind)
        cases = [Case(*sizes, options=options) for sizes in islice(cycle(pool), start, start + _CANDIDATES)]
        yield _fitted(subject, min(cases, key=lambda case: _excess(subject, case)))


@cache
def _pool(kind: str, seed: str, number: int) -> list[tuple[Size, ...]]:
    drawn: list[tuple[Size, ...]] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=number + 1,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(_PROMPTS[kind])
    def draw(sizes: list[Size]) -> None:
        drawn.append(tuple(sizes))

    draw()
    return drawn[::-1]  # Hypothesis begins with the plainest


def _excess(subject: Subject, case: Case) -> float:
    """1 within the budget. A case that the plugin cannot plan is kept, for the law to report."""
    patch_size = subject.spec.processor.patch_size
    try:
        plans = subject.plans(case)
    except Exception:
        return 0
    patches = sum(sum(plan.patches(patch_size)) for plan in plans)
    return max(1, patches / subject.patches, sum(len(plan.tokens) for plan in plans) / _TOKENS)


def _fitted(subject: Subject, case: Case) -> Case:
    while len(case.sizes) > 1 and _excess(subject, case) and not subject.fits(case):
        case = next(case.parts())
    return case
