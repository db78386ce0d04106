"""Serve a model over OpenAI's HTTP API, with a page to try it."""

import argparse
import logging

from tilewise.cli.flags import add_flags, given
from tilewise.engine_args import HARMLESS, SWITCH, EngineArgs
from tilewise.server.options import ServerArgs

_SHORT_FLAGS = {"-tp": "tensor_parallel_size", "-dp": "data_parallel_size", "-q": "quantization"}
_IDLE = {name: values for name, values in HARMLESS.items() if name not in ServerArgs.model_fields} | {
    **dict.fromkeys(["disable_frontend_multiprocessing", "enable_prompt_tokens_details"], SWITCH),
    **dict.fromkeys(["disable_fastapi_docs", "disable_log_requests", "enable_log_requests"], SWITCH),
    "chat_template_content_format": ("auto", "string", "openai"),
    "max_log_len": None,
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="a hub name or a folder; the same as --model")
    add_flags(parser, ServerArgs, "server")
    add_flags(parser, EngineArgs, "engine")
    for flag, name in _SHORT_FLAGS.items():
        text = f"The same as --{name.replace('_', '-')}."
        parser.add_argument(flag, dest=name, default=argparse.SUPPRESS, metavar="VALUE", help=text)
    idle = parser.add_argument_group("accepted for vLLM's sake, with no effect")
    for name, values in _IDLE.items():
        flag = f"--{name.replace('_', '-')}"
        if values is SWITCH:
            idle.add_argument(flag, action=argparse.BooleanOptionalAction)
        else:
            idle.add_argument(flag, choices=values and [*map(str, values)], metavar=None if values else "ANY")


def run(arguments: argparse.Namespace) -> int:
    options, server_options = given(arguments, EngineArgs), given(arguments, ServerArgs)
    if arguments.model_tag and options.setdefault("model", arguments.model_tag) != arguments.model_tag:
        raise ValueError(f"two models are given, {arguments.model_tag} and {options['model']}; give one")
    for name, value in server_options.items():
        # `--api-key KEY MODEL` would serve the default model, to anyone who gives MODEL as the key.
        if "model" not in options and isinstance(value, list) and len(value) > 1:
            flag = f"--{name.replace('_', '-')}"
            raise ValueError(
                f"{flag} takes all {len(value)} words after it, and no model is given; put the model first"
            )
    engine_args, server_args = EngineArgs(**options), ServerArgs(**server_options)

    from tilewise.server.process import serve

    logging.getLogger("tilewise").setLevel(logging.INFO)
    return serve(engine_args, server_args)
