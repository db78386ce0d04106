"""Good, bad and abandoned requests from many clients, against a server process with a small random InternVL.

Exits with 1 unless every good request gets the answer that it gets alone, every bad one gets a 4xx, no block leaks,
and the server's memory is flat over the second half. Needs the InternVL plugin.
"""

import argparse
import asyncio
import base64
import io
import json
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tilewise import LLM, SamplingParams, testing

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from small_internvl import save_internvl

CHAT = "/v1/chat/completions"
TOLERANCE = 1e-3  # of a float32 log-probability
FLAT = 0.02  # the share by which memory may grow over the second half
SIZES = [(150, 100), (160, 120), (100, 150), (120, 160), (64, 64), (1, 1), (200, 100), (3, 400), (333, 333), (640, 480)]
MIB = 2**20

Json = dict[str, Any]


@contextmanager
def server_process(*flags: str) -> Iterator[tuple[psutil.Process, str]]:
    """`tilewise serve` on a free loopback port, and its URL."""
    with TemporaryDirectory() as scratch, (log := Path(scratch, "log")).open("w") as file:
        server = psutil.Popen([sys.executable, "-m", "tilewise", "serve", "--port=0", *flags], stderr=file)
        try:
            while not (found := re.search(r"serving .* at (\S+)\n", log.read_text())):
                if server.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.1)
            yield server, found[1]
        finally:
            server.terminate()
            server.wait()


def jpeg(size: tuple[int, int], seed: int) -> bytes:
    file = io.BytesIO()
    testing.picture(size, seed).save(file, "JPEG")
    return file.getvalue()


def user_message(files: list[bytes], text: str) -> list[Json]:
    urls = [f"data:image/jpeg;base64,{base64.b64encode(file).decode()}" for file in files]
    parts: list[Json] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


@dataclass(frozen=True)
class Question:
    files: list[bytes]
    text: str
    alone: list[dict[int, float]]  # for each token: its log-probability, then the runner-up's

    def body(self, draw: random.Random) -> Json:
        """Bytes after a JPEG's end make a new file of the same picture, and a new salt makes every cache miss."""
        kind = draw.choice(["repeat", "new file", "new salt", "new salt"])
        files = self.files if kind == "repeat" else [file + draw.randbytes(8) for file in self.files]
        return {
            "messages": user_message(files, self.text),
            "cache_salt": str(draw.random()) if kind == "new salt" else None,
            "stream": draw.random() < 0.5,
            "max_tokens": len(self.alone),
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": True,
            "return_token_ids": True,
        }

    def judge(self, choices: list[Json]) -> str:
        tokens = [token for choice in choices for token in choice["token_ids"]]
        scores = [entry["logprob"] for choice in choices for entry in choice["logprobs"]["content"]]
        if len(tokens) != len(self.alone):
            return "WRONG: length"
        for token, score, alone in zip(tokens, scores, self.alone, strict=True):
            best, best_score = next(iter(alone.items()))
            if token not in alone or max(abs(score - alone[token]), best_score - alone[token]) > TOLERANCE:
                return "WRONG: answer"
            if token != best:
                return "good: equal up to a tie"
        return "good: equal"


def make_questions(folder: Path, count: int) -> list[Question]:
    """Each is answered alone, through the Python API, with the caches off."""
    llm = LLM(folder, dtype="float32", enable_prefix_caching=False, mm_processor_cache_gb=0, max_num_seqs=1)
    draw, questions = random.Random(0), []
    for index in range(count):
        files = [jpeg(draw.choice(SIZES), index) for _ in range(draw.choice([0, 1, 1, 1, 1, 2, 3]))]
        text = " ".join(draw.choices(["what", "is", "the", "image", "你好", "😀", str(index)], k=draw.randint(1, 20)))
        params = SamplingParams(temperature=0, max_tokens=draw.randint(1, 16), ignore_eos=True, logprobs=2)
        [output] = llm.chat(user_message(files, text), params, use_tqdm=False)
        scores = output.outputs[0].logprobs or []
        questions.append(Question(files, text, [{t: s.logprob for t, s in each.items()} for each in scores]))
    return questions


def spoil(body: Json, draw: random.Random) -> bytes:
    file = jpeg((150, 100), draw.randrange(1000))
    faults: list[Json] = [
        {"messages": user_message([file, file[: len(file) // 2]], "cut off")},
        {"messages": user_message([draw.randbytes(500)], "no image")},
        {"messages": user_message([file] * 5, "too many")},
        {"messages": user_message([], "\1" * 3000)},
        {"messages": [{"role": "user", "content": [{"type": "image_embeds", "image_embeds": "AAAA"}]}]},
        {"temperature": -1},
        {"tools": [{"type": "function"}]},
        {"guided_regex": "("},
        {"model": "another"},
    ]
    data = json.dumps(body | draw.choice(faults)).encode()
    return data[:-9] if draw.random() < 0.1 else data


@dataclass
class Soak:
    session: aiohttp.ClientSession
    server: psutil.Process
    questions: list[Question]
    outcomes: Counter[str] = field(default_factory=Counter)
    memory: list[int] = field(default_factory=list)  # after each request

    async def client(self, indices: Iterator[int]) -> None:
        for index in indices:
            draw = random.Random(index)
            send = draw.choices([self._good, self._bad, self._abandoned], [8, 1, 1])[0]
            outcome = await send(draw.choice(self.questions), draw)
            self.outcomes[outcome] += 1
            self.memory.append(self.server.memory_info().rss)

    async def metrics(self) -> dict[str, float]:
        async with self.session.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {sample.name.removeprefix("tilewise:"): sample.value for each in families for sample in each.samples}

    async def _good(self, question: Question, draw: random.Random) -> str:
        body = question.body(draw)
        async with self.session.post(CHAT, json=body) as response:
            text = await response.text()
        pieces = re.findall(r"^data: ({.*)$", text, re.MULTILINE) if body["stream"] else [text]
        replies = list(map(json.loads, pieces))
        if response.status != 200 or any("error" in reply for reply in replies):
            return f"WRONG: {text[-200:]}"
        return question.judge([reply["choices"][0] for reply in replies])

    async def _bad(self, question: Question, draw: random.Random) -> str:
        data = spoil(question.body(draw), draw)
        async with self.session.post(CHAT, data=data, headers={"Content-Type": "application/json"}) as response:
            return "bad: refused" if response.status in (400, 404) else f"WRONG: a bad request got {response.status}"

    async def _abandoned(self, question: Question, draw: random.Random) -> str:
        """Either at a random moment, or at its first token."""
        body = question.body(draw) | {"max_tokens": 1000, "n": draw.choice([1, 3])}
        with suppress(TimeoutError):
            async with asyncio.timeout(None if body["stream"] else draw.random() ** 2):
                async with self.session.post(CHAT, json=body) as response:
                    response.close()
        return "abandoned"


async def soak(url: str, server: psutil.Process, questions: list[Question], requests: int, clients: int) -> Json:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        run, indices, start = Soak(session, server, questions), iter(range(requests)), time.perf_counter()
        await asyncio.gather(*(run.client(indices) for _ in range(clients)))
        seconds = time.perf_counter() - start
        await asyncio.sleep(1)  # for the last abandoned ones
        metrics = await run.metrics()
    held = ["kv_cache_usage_perc", "num_requests_running", "num_requests_waiting", "queued_requests", "queued_bytes"]
    totals = ["tiles_encoded_total", "mm_cache_hits_total", "prefix_cache_hits_total", "num_preemptions_total"]
    tenths = [median(run.memory[at * requests // 10 : (at + 1) * requests // 10]) / MIB for at in range(10)]
    growth = tenths[-1] / tenths[4] - 1
    left = {name: metrics[name] for name in held}
    return {
        "seconds": round(seconds),
        "outcomes": dict(run.outcomes.most_common()),
        "engine": {name: int(metrics[name]) for name in totals},
        "left at the end": left,
        "MiB in each tenth": [round(each) for each in tenths],
        "growth over the second half": f"{growth:.1%}",
        "passed": not any(left.values()) and growth <= FLAT and not any("WRONG" in each for each in run.outcomes),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--questions", type=int, default=300, help="How many different ones.")
    parser.add_argument("--no-caches", action="store_true")
    arguments = parser.parse_args()
    # The caches fill early, and the blocks are too few for all clients at once.
    flags = ["--dtype=float32", "--limit-mm-per-prompt=image=4", "--num-gpu-blocks-override=512"]
    flags += ["--mm-processor-cache-gb=0", "--no-enable-prefix-caching"] if arguments.no_caches else []
    flags += [] if arguments.no_caches else ["--mm-processor-cache-gb=0.03"]
    with TemporaryDirectory() as scratch:
        folder = save_internvl(Path(scratch), tile=112)
        questions = make_questions(folder, arguments.questions)
        with server_process(str(folder), *flags) as (server, url):
            report = asyncio.run(soak(url, server, questions, arguments.requests, arguments.clients))
    for name, value in report.items():
        print(f"{name}: {value}")
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
