"""Tilewise alone, across families, interfaces, sizes and features. It looks for the worst gap, not the best figure."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from statistics import median

import peft
import real_sizes
import transformers
from soak import CHAT, server_process, user_message

from tilewise import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from tilewise.engine.blocks import BlockPool
from tilewise.engine.scheduler import Scheduler
from tilewise.engine.sequence import Sequence
from tilewise.engine_args import DEFAULT_MODEL

QUESTION = "What is this?"
SIZES = {"64 pixels": (64, 64), "48 megapixels": (8000, 6000)}
seeds = count()


@contextmanager
def timed(title):
    start = time.perf_counter()
    yield
    print(f"{title:<64}{time.perf_counter() - start:8.2f} s", flush=True)


def about(size):
    return user_message([real_sizes.jpeg(size, next(seeds))], QUESTION)


def tokens(number, **settings):
    return SamplingParams(**{"temperature": 0, "max_tokens": number, "ignore_eos": True} | settings)


def families(scratch):
    """One token from each real vision tower, which stands before a small random decoder except in the default model."""
    images = {name: real_sizes.jpeg(size, next(seeds)) for name, size in SIZES.items()}
    (scratch / "images").mkdir()
    for name, data in images.items():
        (scratch / "images" / f"{name}.jpg").write_bytes(data)
    models = {name: (real_sizes.write_tower(name, scratch / name), "dummy") for name in real_sizes.MODELS}
    for family, (model, load_format) in (models | {"SmolVLM-256M": (DEFAULT_MODEL, "auto")}).items():
        llm, flags = LLM(model, load_format=load_format), [f"--model={model}", f"--load-format={load_format}"]
        llm.chat(about((32, 32)), tokens(1), use_tqdm=False, **cheaply(llm))
        for name, data in images.items():
            with timed(f"{family}, {name}, Python"):
                llm.chat(user_message([data], QUESTION), tokens(1), use_tqdm=False)
        with server_process(*flags) as (_, url):
            for name, data in images.items():
                body = json.dumps({"messages": user_message([data], QUESTION), "max_tokens": 1}).encode()
                with timed(f"{family}, {name}, HTTP"):
                    urllib.request.urlopen(
                        urllib.request.Request(url + CHAT, body, {"Content-Type": "application/json"})
                    )
        with timed(f"{family}, both, tilewise batch from launch"):
            command = ["batch", scratch / "images", "-o", scratch / f"{family}.jsonl", "--max-tokens=1", *flags]
            subprocess.run([sys.executable, "-m", "tilewise", *command], check=True, capture_output=True)


def cheaply(llm):
    options = llm.intake.planner.processor.low_detail
    return {"mm_processor_kwargs": options and options.model_dump(exclude_unset=True)}


def load(scratch):
    llm = LLM(mm_processor_kwargs={"do_image_splitting": False})
    llm.chat(about((64, 64)), tokens(2), use_tqdm=False)
    for number in (1, 26, 256):
        conversations = [about((64, 64)) for _ in range(number)]
        with timed(f"{number} one-tile images at once, 16 tokens each"):
            llm.chat(conversations, tokens(16), use_tqdm=False)
    prompt = {"prompt_token_ids": [1000 + next(seeds) * 7919 % 40000 for _ in range(8000)]}
    with timed("8,000 tokens of context, prefill"):
        llm.generate(prompt, tokens(1), use_tqdm=False)
    with timed("8,000 tokens of context, 64 sampled tokens"):
        llm.generate(prompt, tokens(64, temperature=1), use_tqdm=False)


def features(scratch):
    model = transformers.AutoModelForImageTextToText.from_pretrained(DEFAULT_MODEL)
    peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).save_pretrained(scratch / "lora")
    form = StructuredOutputsParams(json={"type": "array", "items": {"type": "string"}, "minItems": 40})
    for title, options, settings, lora in [
        ("default", {}, {}, None),
        ("sampled with top_p and penalties", {}, {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1}, None),
        ("JSON schema", {}, {"structured_outputs": form}, None),
        ("float32", {"dtype": "float32"}, {}, None),
        ("int8", {"quantization": "int8"}, {}, None),
        ("rank-16 adapter on every layer", {"enable_lora": True}, {}, LoRARequest("a", 1, scratch / "lora")),
        ("2 ranks", {"tensor_parallel_size": 2}, {}, None),
    ]:
        llm = LLM(mm_processor_kwargs={"do_image_splitting": False}, **options)
        llm.chat([about((500, 400)) for _ in range(2)], tokens(4, **settings), use_tqdm=False, lora_request=lora)
        conversations = [about((500, 400)) for _ in range(8)]
        with timed(f"8 one-tile images, 32 tokens each: {title}"):
            llm.chat(conversations, tokens(32, **settings), use_tqdm=False, lora_request=lora)
        llm.shutdown()


def scheduling(scratch):
    pool = BlockPool(10**5, 32, 10**5)
    scheduler = Scheduler(pool, max_sequences=256, max_adapters=1, token_budget=10**6, prefix_caching=True)
    for index in range(256):
        scheduler.add(Sequence([index] * (1000 + index), (), b"", 4096))
    seconds = []
    for _ in range(200):
        start = time.perf_counter()
        scheduler.admit()
        list(scheduler.wanted_images())
        for chunk in scheduler.schedule((), 10**6):
            scheduler.commit(chunk)
            chunk.sequence.tokens.append(1)
        seconds.append(time.perf_counter() - start)
    print(f"{'scheduling 256 running requests, a step':<64}{median(seconds) * 1000:8.2f} ms")


def main():
    parts = {part.__name__: part for part in (scheduling, load, features, families)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    with tempfile.TemporaryDirectory() as scratch:
        for name in parser.parse_args().parts:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
