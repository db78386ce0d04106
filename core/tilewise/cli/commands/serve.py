"""Serve a model over OpenAI's HTTP API, with a page to try it."""

import argparse
import logging

from tilewise.cli.flags import add_flags, given
from tilewise.engine_args import EngineArgs
from tilewise.server.options import ServerArgs


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="a hub name or a folder; the same as --model")
    add_flags(parser, ServerArgs, "server")
    add_flags(parser, EngineArgs, "engine")


def run(arguments: argparse.Namespace) -> int:
    options = given(arguments, EngineArgs)
    if arguments.model_tag and options.setdefault("model", arguments.model_tag) != arguments.model_tag:
        raise ValueError(f"two models are given, {arguments.model_tag} and {options['model']}; give one")
    engine_args, server_args = EngineArgs(**options), ServerArgs(**given(arguments, ServerArgs))

    from tilewise.server.process import serve

    logging.getLogger("tilewise").setLevel(logging.INFO)
    return serve(engine_args, server_args)
