"""The law of service: every valid image is served in bounded memory, and anything else raises `InputError`."""

from collections.abc import Iterator
from typing import Any

import torch

from tilewise.contract import ImageEmbeddings, InputError
from tilewise.contract.errors import RequestError
from tilewise.runner.memory import peak_during
from tilewise.testing.cases import Case
from tilewise.testing.law import Law
from tilewise.testing.subject import Subject
from tilewise.testing.verdicts import LawBroken

_MIB = 2**20
_ALLOWANCE = 256 * _MIB
_BYTES_PER_PIXEL = 16  # of the image: a few copies at Pillow's four bytes

# Lengths grow by steps, so that a plugin that blows an image up is caught before it exhausts the machine.
_STEPS = (1200, 10_000)
_THIN = (1, 100_000)
_LARGE = [(690, 15_420), (8000, 6000)]
_EXAMPLES_FOR_LARGE = 4


def _cases(subject: Subject, name: str) -> Iterator[Case]:
    """Each option set gets the thinnest images together. They come alone too, as a family may cut those otherwise."""
    thorough = subject.examples >= _EXAMPLES_FOR_LARGE
    for index, options in enumerate(subject.options):
        yield Case(_THIN, _THIN[::-1], options=options)
        for size in [(1, 1), _THIN, *_LARGE * thorough] if thorough or not index else []:
            yield from (Case(turned, options=options) for turned in dict.fromkeys([size, size[::-1]]))


def _check(subject: Subject, case: Case) -> None:
    for longest in (step for step in _STEPS if step < max(map(max, case.sizes))):
        _expect_bounded(subject, case.with_sizes([[min(side, longest) for side in size] for size in case.sizes]))
    _expect_bounded(subject, case)
    if subject.fits(case):
        subject.answer(case)
    elif len(case.sizes) == 1:  # too long for this context, which is no fault of the plugin's
        subject.llm(case.options).embed_images(case.images(), mm_processor_kwargs=case.options, use_tqdm=False)
    _expect_refusals(subject, case)


def _expect_bounded(subject: Subject, case: Case) -> None:
    """Watches the process's resident memory, since tracemalloc sees neither Pillow's nor torch's."""

    def cut() -> None:
        subject.tiles(case)

    peak = peak_during(torch.device("cpu"), cut)
    if peak > (limit := _ALLOWANCE + _BYTES_PER_PIXEL * sum(size.area for size in case.sizes)):
        raise LawBroken(f"cutting {case} took {peak // _MIB} MiB, but the limit is {limit // _MIB} MiB")


def _expect_refusals(subject: Subject, case: Case) -> None:
    width, size = subject.spec.decoder.row_width, case.sizes[0]
    invalid = {
        "bytes that are no image": b"no image",
        "an array with no pixels": torch.zeros(0, 5, 3, dtype=torch.uint8),
        "a number": 7,
        "embeddings of the wrong width": ImageEmbeddings(torch.zeros(1, width + 1), size),
        "embeddings with NaNs": ImageEmbeddings(torch.full((1, width), torch.nan), size),
    }
    # A family may take embeddings of any length, but only `InputError` may say that it does not.
    doubtful = {f"embeddings of 7 rows and size {s}": ImageEmbeddings(torch.zeros(7, width), s) for s in (None, size)}
    llm = subject.llm(case.options)
    for what, item in (invalid | doubtful).items():
        prompt: Any = {
            "prompt": subject.spec.processor.placeholder,
            "multi_modal_data": {"image": [item]},
            "mm_processor_kwargs": case.options,
        }
        try:
            llm.intake.request(prompt, None)
        except InputError:
            continue
        except RequestError as error:
            raise LawBroken(f"{what}: {error}, but InputError is owed") from error
        if what in invalid:
            raise LawBroken(f"{what}: accepted, but InputError is owed")


service = Law("service", _check, _cases)
