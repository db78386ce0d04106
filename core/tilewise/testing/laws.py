"""The laws about an image's plan, rows and answer."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from tilewise.contract import ImagePlan
from tilewise.runner.encoding import Part
from tilewise.testing.cases import Case, picture
from tilewise.testing.law import law
from tilewise.testing.patching import patching
from tilewise.testing.reference import Prepared, Reference, prepare
from tilewise.testing.service import service
from tilewise.testing.strategies import drawn_cases
from tilewise.testing.subject import Answer, Subject
from tilewise.testing.sweeps import hard_sizes
from tilewise.testing.verdicts import (
    LOGPROB_TOLERANCE,
    ROW_TOLERANCE,
    LawBroken,
    expect_close,
    expect_same,
    expect_same_tokens,
)

_BFLOAT16_MARGIN = 1.5
_NOTICED = 10 * LOGPROB_TOLERANCE


@law()
def count(subject: Subject, case: Case) -> None:
    """The tiles have the planned sizes, positions fit the tokens, and `arrange` returns the planned rows."""
    runner = subject.runner()
    for plan, tiles in zip(subject.plans(case), subject.tiles(case), strict=True):
        if (positions := plan.positions()) is not None:
            needed = [len(plan.tokens), subject.spec.decoder.position_axes]
            expect_same([*positions.shape], needed, "the positions' shape", "the tokens and the axes in rope_axes need")
        dtype = torch.float32 if tiles and tiles[0].is_floating_point() else torch.uint8
        planned = [(tile.height, tile.width, 3, dtype) for tile in plan.tiles]
        expect_same([(*tile.shape, tile.dtype) for tile in tiles], planned, "the tiles", "the plan has")
        one_of_each = dict(zip(plan.tiles, tiles, strict=True))  # a plan knows no pixels, so only sizes can matter
        features = {size: runner.encode([tile])[0] for size, tile in one_of_each.items()}
        runner.arrange([features[size] for size in plan.tiles], plan)  # raises if the rows differ in number


@law()
def independence(subject: Subject, case: Case) -> None:
    """An image's rows are the same from tiles encoded one by one, and in any company and order over steps."""
    runner, plans = subject.runner(), subject.plans(case)
    tiles = [tile for image in subject.tiles(case) for tile in image]
    alone = [runner.encode([tile])[0] for tile in tiles]

    # A stranger leads the batch, so that even a single tile has company.
    order = torch.randperm(len(tiles), generator=torch.Generator().manual_seed(len(tiles))).tolist()
    batch = [255 - tiles[0], *(tiles[index] for index in order)]
    _, *shuffled = [runner.encode(batch, part=Part(number, 3)) for number in (1, 2, 3)][-1]
    together = [shuffled[order.index(index)] for index in range(len(tiles))]

    def arranged(features: Sequence[Tensor]) -> list[Tensor]:
        rest = iter(features)
        return [runner.arrange(list(islice(rest, len(plan.tiles))), plan) for plan in plans]

    for index, (ours, theirs) in enumerate(zip(arranged(together), arranged(alone), strict=True)):
        tolerance = ROW_TOLERANCE * float(theirs.abs().max())
        expect_close(ours, theirs, tolerance, f"the rows of image {index} in a batch", "alone")


def _many_cases(subject: Subject, name: str) -> Iterator[Case]:
    """Plans need no pixels, so they are tried by the hundred."""
    yield from drawn_cases(subject, name, subject.examples)
    for options in subject.options:
        for index, size in enumerate(hard_sizes(subject, options, 100 * subject.examples)):
            yield Case(*[size] * (1 if index % 4 else 2), options=options)


@law(_many_cases)
def bound(subject: Subject, case: Case) -> None:
    """No image costs more than the costliest of `dummy_sizes`."""
    processor = subject.spec.processor

    def costs(plan: ImagePlan) -> dict[str, int]:
        patches = plan.patches(processor.patch_size)
        return {"tokens": len(plan.tokens), "patches": sum(patches), "patches in one tile": max(patches)}

    sizes = processor.dummy_sizes(subject.parsed(case.options))
    dummies = [costs(subject.plans(case.with_sizes([size]))[0]) for size in sizes]
    for plan in subject.plans(case):
        for what, cost in costs(plan).items():
            if cost > (most := max(dummy[what] for dummy in dummies)):
                raise LawBroken(f"{cost} {what}, but the costliest of dummy_sizes has {most}")


@law()
def parity(subject: Subject, case: Case) -> None:
    """Prompt tokens, pixels and log-probabilities equal the reference's."""
    reference = subject.needed_reference()
    prepared = prepare(reference, case)
    tiles = [tile for image in subject.tiles(case) for tile in image]
    expect_same(len(tiles), len(prepared.tiles), "the number of tiles", "the reference has")
    for index, (ours, theirs) in enumerate(zip(tiles, prepared.tiles, strict=True)):
        expect_close(ours, theirs, 0, f"the pixels of tile {index}", "the reference has")
    answer = subject.answer(case)
    expect_same_tokens(answer.prompt, prepared.tokens, "the reference has")
    expected = _scored(reference, prepared, answer, torch.float32)
    expect_close(answer.logprobs, expected, LOGPROB_TOLERANCE, "the log-probability", "the reference has")


@law()
def embeddings(subject: Subject, case: Case) -> None:
    """What `embed_images` returns gives the image's result, in any prompt that tiles the image as it would alone."""

    def tiled_as_alone(index: int, plan: ImagePlan) -> bool:
        [alone] = subject.plans(case.with_sizes([case.sizes[index]]))
        return (plan.tiles, plan.rows) == (alone.tiles, alone.rows)

    places = [index for index, plan in enumerate(subject.plans(case)) if tiled_as_alone(index, plan)]
    if not places:
        case, places = case.with_sizes(case.sizes[:1]), [0]
    items: list[object] = list(case.images())
    llm = subject.llm(case.options)
    for index in places[1:] or places:  # the first of several stays an image, so that the two kinds are mixed
        [items[index]] = llm.embed_images([items[index]], mm_processor_kwargs=case.options, use_tqdm=False)
    ours, theirs = subject.answer(case, items), subject.answer(case)
    expect_same_tokens(ours.prompt, theirs.prompt, "the images give")
    expect_close(ours.logprobs, theirs.logprobs, LOGPROB_TOLERANCE, "the log-probability", "the images give")
    expect_same(ours.tokens, theirs.tokens, "the answer", "the images give")


LAWS = (count, independence, bound, parity, embeddings, service, patching)


@law()
def bfloat16(subject: Subject, case: Case) -> None:
    """Against the float32 reference, our error in bfloat16 is at most 1.5 times the reference's own."""
    reference = subject.needed_reference()
    prepared, answer = prepare(reference, case), subject.answer(case, dtype=torch.bfloat16)
    expect_same_tokens(answer.prompt, prepared.tokens, "the reference has")
    exact, rounded = (_scored(reference, prepared, answer, dtype) for dtype in (torch.float32, torch.bfloat16))
    ours, theirs = (float((values - exact).square().mean().sqrt()) for values in (answer.logprobs, rounded))
    if not ours <= _BFLOAT16_MARGIN * theirs:
        raise LawBroken(f"an RMS error of {ours:.3g}, but the reference's is {theirs:.3g}")


@law(lambda subject, name: islice(drawn_cases(subject, name, 1), 1))
def sensitivity(subject: Subject, case: Case) -> None:
    """A wrong image changes the result by far more than the tolerance. If not, parity on these weights is empty."""
    decoder = subject.spec.decoder
    if decoder.early_layers >= decoder.layers:
        raise LawBroken(
            f"features are added after {decoder.early_layers} of {decoder.layers} layers, so no token reads the last "
            f"of them; give shrink layers={decoder.early_layers + 1}"
        )
    *others, last = case.images()
    right, wrong = subject.answer(case), subject.answer(case, [*others, picture(last.size, seed=len(case.sizes))])
    if (change := float((right.logprobs - wrong.logprobs).abs().max())) < _NOTICED:
        raise LawBroken(f"a wrong image moves the log-probabilities by {change:.2g}, but {_NOTICED} is needed")


def _scored(reference: Reference, prepared: Prepared, answer: Answer, dtype: torch.dtype) -> Tensor:
    return reference.logprobs(prepared, answer.tokens, dtype).gather(1, answer.likeliest)
