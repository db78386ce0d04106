"""The same requests through `LLM.chat` and through a server process, in alternating rounds."""

import argparse
import asyncio
import json
import time
from statistics import median
from typing import Any

import aiohttp
from soak import CHAT, jpeg, server_process, user_message

from tilewise import LLM, SamplingParams
from tilewise.engine_args import DEFAULT_MODEL


async def over_http(url: str, bodies: list[dict[str, Any]]) -> None:
    async with aiohttp.ClientSession(
        url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(), raise_for_status=True
    ) as session:

        async def send(body: dict[str, Any]) -> None:
            async with session.post(CHAT, json=body) as response:
                if '"finish_reason":"length"' not in (text := await response.text()):
                    raise SystemExit(f"an answer was cut short: {text[-200:]}")

        await asyncio.gather(*map(send, bodies))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--requests", type=int, default=8, help="All are sent at once, each with its own image.")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--mm-processor-kwargs",
        default='{"do_image_splitting": false}',
        help="By default one tile to an image, which gives HTTP its largest share of the work.",
    )
    arguments = parser.parse_args()
    sampling = {"temperature": 0, "ignore_eos": True, "max_tokens": arguments.max_tokens}
    llm = LLM(arguments.model, max_model_len=2048, mm_processor_kwargs=json.loads(arguments.mm_processor_kwargs))
    flags = [arguments.model, "--max-model-len=2048", f"--mm-processor-kwargs={arguments.mm_processor_kwargs}"]
    seeds = iter(range(10**9))

    def tokens_per_second(way: str, url: str, count: int) -> float:
        conversations = [user_message([jpeg((640, 480), next(seeds))], "Describe this.") for _ in range(count)]
        start = time.perf_counter()
        if way == "Python":
            llm.chat(conversations, SamplingParams(**sampling), use_tqdm=False)
        else:
            fields = sampling | {"stream": way == "HTTP, streamed"}
            asyncio.run(over_http(url, [{"messages": messages, **fields} for messages in conversations]))
        return count * arguments.max_tokens / (time.perf_counter() - start)

    rates: dict[str, list[float]] = {"Python": [], "HTTP": [], "HTTP, streamed": []}
    with server_process(*flags) as (_, url):
        for way in ("Python", "HTTP"):  # to warm both engines
            tokens_per_second(way, url, 2)
        for _ in range(arguments.rounds):
            for way, each in rates.items():
                each.append(tokens_per_second(way, url, arguments.requests))
    for way, each in rates.items():
        share = median(each) / median(rates["Python"])
        print(f"{way:<16}{median(each):7.1f} tokens/s {share:5.0%}   rounds: {' '.join(f'{r:.1f}' for r in each)}")


if __name__ == "__main__":
    main()
