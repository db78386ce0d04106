"""Scores a model on generated questions with known answers: rendered text, colours and counts, one tile each.

python benchmarks/accuracy.py --answers bf16.json
python benchmarks/accuracy.py --quantization int8 --against bf16.json
"""

import argparse
import json
import random
import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from tilewise import LLM, SamplingParams
from tilewise.cli.flags import add_flags, given
from tilewise.engine_args import DEFAULT_MODEL, EngineArgs

SIDE = 512
COLOURS = ["red", "green", "blue", "yellow", "orange", "purple", "pink", "brown", "black", "gray"]
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SHAPES = {"circle": 64, "square": 4, "triangle": 3}  # by their sides


class Question(NamedTuple):
    kind: str
    image: Image.Image
    text: str
    answer: str
    choices: list[str]  # a reply is judged by the first of these that it has; without any, by having the answer


def code(rng: random.Random) -> Question:
    """No word, so that the decoder cannot guess it, and some in print that is hard to read."""
    image = Image.new("RGB", (SIDE, SIDE), tuple(rng.randrange(170, 256) for _ in range(3)))
    answer = "".join(rng.choices("ABCDEFGHJKLMNPRSTUVWXYZ23456789", k=rng.randint(4, 7)))
    font, place = ImageFont.load_default(rng.choice([16, 24, 32, 48])), (rng.randrange(20, 220), rng.randrange(20, 440))
    ImageDraw.Draw(image).text(place, answer, "black", font)
    return Question("text", image, "What does the text say? Answer with one word.", answer.lower(), [])


def colour(rng: random.Random) -> Question:
    shapes, colours = rng.sample(list(SHAPES), 2), rng.sample(COLOURS, 2)
    image = _draw(rng, list(zip(shapes, colours, strict=True)))
    return Question("colour", image, f"What color is the {shapes[0]}? Answer with one word.", colours[0], COLOURS)


def count(rng: random.Random) -> Question:
    shape, number = rng.choice(list(SHAPES)), rng.randint(1, 6)
    image = _draw(rng, [(shape, rng.choice(COLOURS)) for _ in range(number)])
    return Question("count", image, f"How many {shape}s are there? Answer with a number.", NUMBERS[number], NUMBERS)


KINDS: list[Callable[[random.Random], Question]] = [code, colour, count]


def _draw(rng: random.Random, shapes: list[tuple[str, str]]) -> Image.Image:
    """Each in its own cell of a 3 by 3 grid."""
    image, cell = Image.new("RGB", (SIDE, SIDE), "white"), SIDE // 3
    for (shape, fill), place in zip(shapes, rng.sample(range(9), len(shapes)), strict=True):
        x, y = (at * cell + cell // 2 + rng.randint(-12, 12) for at in divmod(place, 3))
        ImageDraw.Draw(image).regular_polygon((x, y, rng.randint(40, 68)), SHAPES[shape], fill=fill)
    return image


def is_right(question: Question, reply: str) -> bool:
    words = re.findall(r"\w+", reply.lower().replace("grey", "gray"))
    if not question.choices:
        return question.answer in words
    words = [NUMBERS[int(word)] if re.fullmatch("[0-9]", word) else word for word in words]
    return next((word for word in words if word in question.choices), None) == question.answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--questions", type=int, default=1500)
    parser.add_argument("--answers", type=Path, help="write the replies to this file")
    parser.add_argument("--against", type=Path, help="compare with the replies of another run")
    add_flags(parser, EngineArgs, "engine")
    arguments = parser.parse_args()

    questions = [KINDS[index % len(KINDS)](random.Random(index)) for index in range(arguments.questions)]
    one_tile: dict[str, Any] = {"model": DEFAULT_MODEL, "mm_processor_kwargs": {"do_image_splitting": False}}
    llm = LLM(**one_tile | given(arguments, EngineArgs))
    chats = [
        [{"role": "user", "content": [{"type": "image_pil", "image_pil": q.image}, {"type": "text", "text": q.text}]}]
        for q in questions
    ]
    start = time.perf_counter()
    replies = [output.outputs[0].text for output in llm.chat(chats, SamplingParams(temperature=0, max_tokens=20))]
    seconds = time.perf_counter() - start

    marks = list(map(is_right, questions, replies))
    for kind in dict.fromkeys(question.kind for question in questions):
        own = [mark for question, mark in zip(questions, marks, strict=True) if question.kind == kind]
        print(f"{kind:7}{mean(own):7.1%} of {len(own)}")
    print(f"{'all':7}{mean(marks):7.1%} of {len(marks)}, in {seconds:.1f} s")
    if arguments.answers:
        arguments.answers.write_text(json.dumps(replies, indent=0))
    if arguments.against:
        others = json.loads(arguments.against.read_text())
        changes = [mark - is_right(q, other) for q, mark, other in zip(questions, marks, others, strict=True)]
        same = sum(reply == other for reply, other in zip(replies, others, strict=True))
        print(f"against {arguments.against}: {same} equal replies, {changes.count(1)} won, {changes.count(-1)} lost")


if __name__ == "__main__":
    main()
