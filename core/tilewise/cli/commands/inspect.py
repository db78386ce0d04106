"""Show the tiles and tokens of images, or with none, the dummy images and their memory. Needs no weights."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from tilewise.cli.flags import add_flags, given
from tilewise.engine_args import EngineArgs


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images", nargs="*", metavar="IMAGE", help="a path or a data URL; all are planned as one prompt"
    )
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="Draw the tiles over the images.")
    add_flags(parser, EngineArgs, "engine")


def run(arguments: argparse.Namespace) -> int:
    if arguments.output and not arguments.images:
        raise ValueError("-o draws tiles over images, but there are none; give an IMAGE")
    engine = EngineArgs(**given(arguments, EngineArgs))

    from tilewise.cli.drawing import draw_tiles
    from tilewise.cli.inspection import inspect_dummies, inspect_images
    from tilewise.intake.images import open_image

    sources = [open_image(image) for image in arguments.images]
    report = inspect_images(engine, arguments.images, sources) if sources else inspect_dummies(engine)
    if arguments.output:
        boxes = ([tile.box for tile in image.tiles] for image in report.images)
        draw_tiles(zip((source.decode() for source in sources), boxes, strict=True)).save(arguments.output)
    print(json.dumps(asdict(report), indent=2) if arguments.json else report)
    return 0
