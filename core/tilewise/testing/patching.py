"""The law of patching: loading a processor twice gives equal ones, and leaves transformers as it was."""

import reprlib
import sys
from collections.abc import Iterator
from copy import copy
from types import FunctionType
from typing import Any

from tilewise.contract import MultiModalProcessor, Slot
from tilewise.plugins import registry
from tilewise.testing.cases import Case
from tilewise.testing.law import Law
from tilewise.testing.pristine import pristine
from tilewise.testing.subject import Subject
from tilewise.testing.verdicts import LawBroken, expect_same

_CONTAINERS = (dict, list)
_DATA = (bool, int, float, str, tuple, type(None), *_CONTAINERS)


def _check(subject: Subject, case: Case) -> None:
    first = subject.spec.processor
    settings = first.hf.image_processor.to_dict()
    before = {name: copy(value) if type(value) in _CONTAINERS else value for name, value in _attributes()}
    second = registry().claim(subject.checkpoint).processor
    for name, value in _attributes():
        if (old := before.get(name)) is not value and not (type(value) in _CONTAINERS and old == value):
            raise LawBroken(f"{name} is {reprlib.repr(value)} after loading, but was {reprlib.repr(old)}")
    _expect_no_earlier_patch(first)

    again = second.hf.image_processor.to_dict()
    for name in settings | again:
        expect_same(again.get(name), settings.get(name), f"{name} at the second load", "the first had")
    vocabularies = [processor.hf.tokenizer.get_added_vocab() for processor in (second, first)]
    expect_same(vocabularies[0], vocabularies[1], "the added tokens at the second load", "the first had")
    slot = Slot(0, 1, subject.parsed(case.options))
    for size in case.sizes:
        ours, theirs = (processor.plan(size, slot) for processor in (second, first))
        if repr(ours) != repr(theirs):
            plans = [reprlib.repr(vars(plan)) for plan in (ours, theirs)]
            raise LawBroken(f"the second load plans {plans[0]}, but the first {plans[1]}")


def _expect_no_earlier_patch(processor: MultiModalProcessor[Any, Any]) -> None:
    """A patch made at import or at the first load shows as the plugin's code, or as a default unlike the source's."""
    plugin = type(processor).__module__.partition(".")[0]
    for name, value in _attributes():
        function = value.__func__ if type(value) in (classmethod, staticmethod) else value
        if type(function) is FunctionType and function.__globals__.get("__name__", "").partition(".")[0] == plugin:
            raise LawBroken(f"{name} is code from {plugin}, but should be transformers' own")

    for kind in type(processor.hf.image_processor).__mro__:
        if kind.__module__.startswith("transformers.models."):
            original = getattr(pristine(kind.__module__), kind.__name__)
            for name, value in vars(kind).items():
                if type(value) in _DATA and not name.startswith("_"):
                    expect_same(value, getattr(original, name, None), f"{kind.__name__}.{name}", "its source has")


def _attributes() -> Iterator[tuple[str, Any]]:
    """Of each module of transformers that is loaded, and of the classes that it defines."""
    for path, module in list(sys.modules.items()):
        if path.partition(".")[0] != "transformers":
            continue
        members = dict(vars(module))
        kinds = {f"{path}.{name}": kind for name, kind in members.items() if issubclass(type(kind), type)}
        owners = {path: members} | {name: vars(kind) for name, kind in kinds.items() if kind.__module__ == path}
        for owner, attributes in owners.items():
            for name, value in attributes.items():
                if name not in ("__builtins__", "__warningregistry__", "__slotnames__"):  # Python's own bookkeeping
                    yield f"{owner}.{name}", value


patching = Law("patching", _check, lambda subject, name: [Case((640, 427), options=subject.options[0])])
