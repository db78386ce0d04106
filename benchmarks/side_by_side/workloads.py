"""The work that every engine is given. Each round has new images and text, so no cache carries over."""

import random
from importlib.resources import files
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

PHOTOGRAPHS = ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "hubble_deep_field.jpg", "ihc.png"]
DESCRIBE = "Describe this image in as much detail as you can."
QUESTIONS = ["What is this?", "What colours do you see?", "Is there a person?", "Where was it taken?"]
QUESTIONS += ["Is it day or night?", "What is in the background?", "Is there any text?", "Give it a title."]
WORDS = "apple river stone window garden silver market candle forest letter orange bridge winter pocket yellow engine"


class Workloads:
    """A job is a list of requests, and whether they go "together", "in turn", or as a "stream" and its disturbance."""

    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self._random = folder, random.Random(seed)

    def launch(self):
        return _job([_ask(self._photograph((400, 300)), QUESTIONS[0], 8, split=False) for _ in range(2)])

    def small(self):
        """32 one-tile images, 32 to 160 new tokens"""
        sizes = [(self._random.randint(64, 512), self._random.randint(64, 512)) for _ in range(32)]
        lengths = self._random.sample([32 + 128 * index // 31 for index in range(32)], 32)
        return _job([_ask(self._photograph(s), DESCRIBE, n, split=False) for s, n in zip(sizes, lengths, strict=True)])

    def photographs(self):
        """3 photographs, 43 tiles, 64 tokens each"""
        return _job([_ask(self._photograph(size), DESCRIBE, 64) for size in ((2048, 1536), (1200, 1600), (1500, 1500))])

    def questions(self):
        """8 questions on one 17-tile image, 32 tokens each"""
        image = self._photograph((1500, 1500))
        return _job([_ask(image, question, 32) for question in QUESTIONS])

    def pages(self):
        """4 pages of 13 tiles in turn, which differ in one field"""
        page, font = Image.new("RGB", (1600, 1200), "white"), ImageFont.load_default(30)
        for line in range(22):
            ImageDraw.Draw(page).text((30, 110 + 48 * line), self._words(17), "black", font)
        asks = []
        for _ in range(4):
            filled = page.copy()
            ImageDraw.Draw(filled).text((30, 30), f"Invoice {self._random.randrange(10**5)}", "black", font)
            asks.append(_ask(self._save(filled, "png"), "What is the invoice number?", 12))
        return _job(asks, "in turn")

    def single(self):
        """1 one-tile image, 128 tokens"""
        return _job([_ask(self._photograph((500, 400)), DESCRIBE, 128, split=False)])

    def decode(self):
        """One stream of 256 sampled tokens"""
        return _job([_ask(None, f"Write a long story about: {self._words(3)}.", 256, temperature=1.0)])

    def copy(self):
        """One stream of 128 tokens that copies its prompt"""
        line = self._words(24)
        return _job([_ask(None, "Continue.", 128, begun=f" {line}. {line}. {line}.")])

    def gap(self):
        """Longest gap in a stream while a 13-tile image arrives"""
        stream = _ask(None, f"Write a long story about: {self._words(3)}.", 100, temperature=1.0)
        return _job([stream, _ask(self._photograph((2048, 1536)), DESCRIBE, 1)], "stream")

    def _words(self, count):
        return " ".join(self._random.choices(WORDS.split(), k=count))

    def _photograph(self, size):
        source = Image.open(files("skimage") / "data" / self._random.choice(PHOTOGRAPHS)).convert("RGB")
        left, top = (self._random.uniform(0, side / 5) for side in source.size)
        image = source.resize(size, box=(left, top, *source.size))
        image.info.clear()
        return self._save(image, "jpg")

    def _save(self, image, suffix):
        path = self._folder / f"{self._random.getrandbits(64):x}.{suffix}"
        image.save(path)
        return str(path)


NAMES = ["small", "photographs", "questions", "pages", "single", "decode", "copy", "gap"]


def _ask(image, question, tokens, *, split=True, temperature=0.0, begun=""):
    prompt = f"<|im_start|>User:{'<image>' if image else ' '}{question}<end_of_utterance>\nAssistant:{begun}"
    return {"image": image, "prompt": prompt, "tokens": tokens, "split": split, "temperature": temperature}


def _job(asks, order="together"):
    return {"asks": asks, "order": order}
