"""Check that a checkpoint and its plugin obey the laws."""

import argparse
import importlib.util
import json
import sys
import time
from collections.abc import Callable
from functools import partial

from tilewise.cli.flags import add_flags, given
from tilewise.engine_args import EngineArgs

_PATCHES = 8192  # in a prompt, where the model allows it: at full size a CPU takes up to a second for a thousand


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument(
        "--sweep",
        type=int,
        metavar="SIZES",
        help="In place of the laws, compare plans with the reference's token counts on this many sizes. "
        "Needs no weights.",
    )
    parser.add_argument("--examples", type=int, default=1, help="Prompts for each law. Default: 1, of two images.")
    parser.add_argument(
        "--options",
        type=json.loads,
        action="append",
        metavar="JSON",
        help="The mm_processor_kwargs of some of the prompts. Repeat it for more sets.",
    )
    parser.add_argument(
        "--reference",
        metavar="MODEL",
        help="The same weights in transformers' layout, or none. Default: MODEL, if transformers has it.",
    )
    add_flags(parser, EngineArgs, "engine")


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("hypothesis") is None:
        print("tilewise: check needs Hypothesis; install the testing extra, tilewise[testing]", file=sys.stderr)
        return 1
    engine = EngineArgs(**given(arguments, EngineArgs))

    import transformers

    from tilewise import testing

    transformers.utils.logging.disable_progress_bar()
    subject = testing.Subject(
        engine.model,
        options=arguments.options or [{}],
        examples=arguments.examples,
        patches=_PATCHES,
        engine=engine.model_dump(exclude_unset=True, exclude={"model"}),
    )
    for options in subject.options:  # a mistyped option breaks no law
        subject.parsed(options)
    if arguments.reference not in (None, "none"):
        subject.reference = testing.TransformersReference(arguments.reference)
    elif arguments.reference or (engine.load_format == "dummy" and arguments.sweep is None):
        subject.reference = None

    def report(name: str, check: Callable[[], int]) -> bool | None:
        passed: bool | None
        started = time.monotonic()
        try:
            passed, verdict = True, f"passed (cases: {check()}; {time.monotonic() - started:.1f} s)"
        except testing.NotChecked as reason:
            passed, verdict = None, f"not checked: {reason}"
        except testing.LawBroken as failure:
            passed, verdict = False, f"FAILED: {failure}"
        print(f"{name:<13}{verdict}", flush=True)
        return passed

    if arguments.sweep is not None:
        return 0 if report("sweep", partial(testing.sweep, subject, arguments.sweep)) else 1
    subject.llm()  # nor does an engine that cannot start
    laws = [*testing.LAWS, *([testing.bfloat16] if engine.dtype == "bfloat16" else [])]
    return int(False in [report(law.name, partial(law, subject)) for law in laws])
