"""List the installed plugins, and why any failed to load."""

import argparse

from tilewise.plugins import registry


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    for plugin in registry().plugins:
        print(f"{plugin.name:<12} {plugin.distribution:<28} {plugin.status}")
    return 0
