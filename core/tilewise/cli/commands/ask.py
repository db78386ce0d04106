"""Ask a question about one or more images."""

import argparse
import asyncio
import sys

import tilewise
from tilewise.cli.flags import add_flags, given
from tilewise.engine_args import EngineArgs


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="a path or a data URL")
    parser.add_argument("question", metavar="QUESTION")
    parser.add_argument("--max-tokens", type=int, default=512, help="The longest answer. Default: 512.")
    parser.add_argument("--temperature", type=float, default=0, help="Default: 0, the likeliest answer.")
    add_flags(parser, EngineArgs, "engine")


def run(arguments: argparse.Namespace) -> int:
    from tilewise.intake.images import open_image

    params = tilewise.SamplingParams(
        max_tokens=arguments.max_tokens, temperature=arguments.temperature, output_kind=tilewise.RequestOutputKind.DELTA
    )
    for image in arguments.images:  # a mistyped path should not wait for the model to download
        open_image(image)
    content = [*({"type": "image", "image": image} for image in arguments.images), arguments.question]
    llm = tilewise.AsyncLLM(**given(arguments, EngineArgs))

    async def stream() -> None:
        begun = False
        async for output in llm.chat([{"role": "user", "content": content}], params):
            answer = output.outputs[0]
            text = answer.text if begun else answer.text.lstrip()
            begun = begun or bool(text)
            print(text, end="\n" if output.finished else "", flush=True)
            if answer.finish_reason == "length":
                print("tilewise: the answer was cut short; raise --max-tokens", file=sys.stderr)

    asyncio.run(stream())
    return 0
