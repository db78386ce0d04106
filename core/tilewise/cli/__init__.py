"""The `tilewise` command."""

import argparse
import importlib
import logging
import pkgutil
import sys
from collections.abc import Sequence

from tilewise.cli import commands
from tilewise.contract.errors import TilewiseError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tilewise", description="Run vision-language models.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        name = found.name.replace("_", "-")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        command.configure(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args([_dashed(word) for word in (sys.argv[1:] if argv is None else argv)])

    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        return arguments.run(arguments)
    except (TilewiseError, ValueError, OSError) as error:
        print(f"tilewise: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _dashed(word: str) -> str:
    """A flag may be written with `_` for `-`."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") and " " not in flag else word
