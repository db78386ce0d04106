"""Keeping Python's garbage collector out of the way."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def importing() -> Iterator[None]:
    """torch and transformers make many objects and no garbage. These go to the oldest generation unsearched."""
    with collector_paused():
        before = gc.get_count()[0]
        yield
        if gc.get_count()[0] - before > 10_000 and not gc.get_freeze_count():  # what the program froze stays frozen
            gc.freeze()
            gc.unfreeze()
