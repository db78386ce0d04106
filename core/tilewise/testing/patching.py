"""The law of patching: loading a processor twice gives equal ones, and leaves transformers as it was."""

import inspect
import reprlib
import sys
from collections.abc import Iterator
from copy import copy
from pathlib import Path
from typing import Any

from tilewise.contract import Slot
from tilewise.plugins import registry
from tilewise.testing.cases import Case
from tilewise.testing.law import Law
from tilewise.testing.subject import Subject
from tilewise.testing.verdicts import LawBroken, expect_same


def _check(subject: Subject, case: Case) -> None:
    first = subject.spec.processor
    settings = first.hf.image_processor.to_dict()
    before = {name: copy(value) if type(value) in (dict, list) else value for name, value in _attributes(subject)}
    second = registry().claim(subject.checkpoint).processor

    plugin = Path(inspect.getfile(type(first))).parent
    for name, value in _attributes(subject):
        if (old := before.get(name)) is not value and not (type(value) in (dict, list) and old == value):
            raise LawBroken(f"{name} is {reprlib.repr(value)} after loading, but was {reprlib.repr(old)}")
        # A patch that is applied once, at import or at the first load, is known by where its code is.
        code = getattr(getattr(value, "__func__", value), "__code__", None) if callable(value) else None
        if inspect.iscode(code) and Path(code.co_filename).is_relative_to(plugin):
            raise LawBroken(f"{name} is code from {code.co_filename}, but should be transformers' own")

    again = second.hf.image_processor.to_dict()
    for name in settings | again:
        expect_same(again.get(name), settings.get(name), f"{name} at the second load", "the first had")
    vocabularies = [processor.hf.tokenizer.get_added_vocab() for processor in (second, first)]
    expect_same(vocabularies[0], vocabularies[1], "the added tokens at the second load", "the first had")
    slot = Slot(0, 1, subject.parsed(case.options))
    for size in case.sizes:
        ours, theirs = (vars(processor.plan(size, slot)) for processor in (second, first))
        if ours != theirs:
            raise LawBroken(f"the second load plans {reprlib.repr(ours)}, but the first {reprlib.repr(theirs)}")


def _attributes(subject: Subject) -> Iterator[tuple[str, Any]]:
    """Of transformers' classes behind the processor and the config, and of the modules that define them."""
    hf = subject.spec.processor.hf
    instances = (hf.image_processor, hf.tokenizer, subject.spec.decoder.hf)
    kinds = {kind for each in instances for kind in type(each).__mro__ if kind.__module__.startswith("transformers.")}
    for owner in [*kinds, *{sys.modules[kind.__module__] for kind in kinds}]:
        for name, value in vars(owner).items():
            if name not in ("__builtins__", "__warningregistry__", "__slotnames__"):  # Python's own bookkeeping
                yield f"{owner.__name__}.{name}", value


patching = Law("patching", _check, lambda subject, name: [Case((640, 427), options=subject.options[0])])
