"""One engine in a process of its own, which may belong to another environment. Jobs and results are JSON lines.

An engine's `run` takes requests together and returns each one's prompt and answer lengths. Its `stream` starts the
second request when the first has ten tokens, and returns the times of the first one's tokens.
"""

import asyncio
import base64
import itertools
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DISTURBED_AT = 10


def _prompt(ask, load):
    """In the form that vLLM and Tilewise share."""
    images = {"multi_modal_data": {"image": load(ask["image"])}} if ask["image"] else {}
    return {"prompt": ask["prompt"], "mm_processor_kwargs": {"do_image_splitting": ask["split"]}, **images}


def _sampling(ask):
    return {"max_tokens": ask["tokens"], "temperature": ask["temperature"], "ignore_eos": True}


def _lengths(output):
    return len(output.prompt_token_ids), len(output.outputs[0].token_ids)


def _picture(path):
    from PIL import Image

    return Image.open(path).convert("RGB")


class Tilewise:
    def __init__(self, dtype, **options):
        import tilewise

        self._params, self._llm = tilewise.SamplingParams, tilewise.AsyncLLM(MODEL, dtype=dtype, **options)

    def run(self, asks):
        async def together():
            return await asyncio.gather(*map(self._answer, asks))

        return asyncio.run(together())

    def stream(self, ask, disturbance):
        async def disturbed():
            times, other = [], None
            async for output in self._llm.generate(_prompt(ask, str), self._params(**_sampling(ask))):
                times.append(time.perf_counter())
                if other is None and len(output.outputs[0].token_ids) >= DISTURBED_AT:
                    other = asyncio.create_task(self._answer(disturbance))
            await other
            return times

        return asyncio.run(disturbed())

    async def _answer(self, ask):
        params = self._params(**_sampling(ask), output_kind=2)
        return _lengths([output async for output in self._llm.generate(_prompt(ask, str), params)][-1])


class Transformers:
    """`generate` on batches of similar answer length. It cannot take a request in the middle of a stream."""

    def __init__(self, dtype, batch=16):
        import transformers

        self._processor, self._batch = transformers.AutoProcessor.from_pretrained(MODEL), batch
        self._processor.tokenizer.padding_side = "left"
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)

    def run(self, asks):
        lengths, order = {}, sorted(range(len(asks)), key=lambda index: asks[index]["tokens"])
        size = 1 if asks[0]["split"] else self._batch  # many tiles at once are no faster, and take gigabytes
        for first in range(0, len(order), size):
            batch = [asks[index] for index in order[first : first + size]]
            images, last = [[_picture(ask["image"])] for ask in batch if ask["image"]], batch[-1]
            settings = {"do_image_splitting": last["split"], "padding": True, "return_tensors": "pt"}
            inputs = self._processor(images or None, [ask["prompt"] for ask in batch], **settings)
            count = last["tokens"]
            self._model.generate(
                **inputs, min_new_tokens=count, max_new_tokens=count, do_sample=last["temperature"] > 0
            )
            for index, mask in zip(order[first:], inputs["attention_mask"], strict=False):
                lengths[index] = (int(mask.sum()), asks[index]["tokens"])
        return [lengths[index] for index in range(len(asks))]


class VLLM:
    def __init__(self, dtype, **options):
        import vllm

        limits = {"max_model_len": 4096, "limit_mm_per_prompt": {"image": 1}}
        self._params, self._llm = vllm.SamplingParams, vllm.LLM(MODEL, dtype=dtype, **limits | options)
        self._ids = itertools.count()

    def run(self, asks):
        pictures = {path: _picture(path) for path in {ask["image"] for ask in asks} if path}
        prompts, params = [_prompt(ask, pictures.get) for ask in asks], [self._params(**_sampling(ask)) for ask in asks]
        return [_lengths(output) for output in self._llm.generate(prompts, params, use_tqdm=False)]

    def stream(self, ask, disturbance):
        engine, times, name = self._llm.llm_engine, [], f"stream{next(self._ids)}"
        engine.add_request(name, _prompt(ask, _picture), self._params(**_sampling(ask)))
        while engine.has_unfinished_requests():
            if any(output.request_id == name for output in engine.step()):
                times.append(time.perf_counter())
                if len(times) == DISTURBED_AT:
                    engine.add_request(
                        f"{name}+", _prompt(disturbance, _picture), self._params(**_sampling(disturbance))
                    )
                    times.append(time.perf_counter())  # its server would prepare the image in another process
        return times


class LlamaCpp:
    def __init__(self, dtype, server, model, mmproj, flags=()):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._url, threads = f"http://127.0.0.1:{port}", os.environ["OMP_NUM_THREADS"]
        settings = f"--host 127.0.0.1 --port {port} --offline --no-webui -t {threads} -c 8192 -np 8 -kvu".split()
        process = subprocess.Popen([server, "-m", model, "--mmproj", mmproj, *settings, *flags])
        while process.poll() is None:
            try:
                self._marker = json.load(urllib.request.urlopen(f"{self._url}/props"))["media_marker"]
                return
            except OSError:
                time.sleep(0.02)
        raise SystemExit("llama.cpp's server ended")

    def run(self, asks):
        if asks[0]["image"] and len({ask["image"] for ask in asks}) == 1:  # only one slot after another shares a prefix
            return [self._answer(ask) for ask in asks]
        with ThreadPoolExecutor(len(asks)) as threads:
            return list(threads.map(self._answer, asks))

    def stream(self, ask, disturbance):
        times = []
        with ThreadPoolExecutor() as threads:
            for line in self._post(ask, stream=True):
                if line.startswith(b"data:"):
                    times.append(time.perf_counter())
                    if len(times) == DISTURBED_AT:
                        threads.submit(self._answer, disturbance)
        return times

    def _answer(self, ask):
        reply = json.load(self._post(ask))
        return reply["tokens_evaluated"], reply["tokens_predicted"]

    def _post(self, ask, **fields):
        prompt = ask["prompt"]
        if ask["image"]:
            data = base64.b64encode(Path(ask["image"]).read_bytes()).decode()
            prompt = {"prompt_string": prompt.replace("<image>", self._marker), "multimodal_data": [data]}
        body = {"prompt": prompt, "n_predict": ask["tokens"], "temperature": ask["temperature"], "ignore_eos": True}
        return urllib.request.urlopen(f"{self._url}/completion", json.dumps(body | fields).encode())


def main():
    kind, options, descriptor = sys.argv[1:]
    engine = {"tilewise": Tilewise, "transformers": Transformers, "vllm": VLLM, "llama.cpp": LlamaCpp}[kind]
    engine = engine(**json.loads(options))
    with os.fdopen(int(descriptor), "w", buffering=1) as results:
        for job in map(json.loads, sys.stdin):
            start, result = time.perf_counter(), None
            if kind == "llama.cpp" and not job["asks"][0]["split"]:
                pass  # it cannot be told to keep an image in one tile
            elif job["order"] != "stream":
                batches = [job["asks"]] if job["order"] == "together" else [[ask] for ask in job["asks"]]
                lengths = [each for batch in batches for each in engine.run(batch)]
                result = {"seconds": time.perf_counter() - start, "lengths": lengths}
            elif hasattr(engine, "stream"):
                gaps = [later - earlier for earlier, later in itertools.pairwise(engine.stream(*job["asks"]))]
                result = {"seconds": max(gaps), "lengths": []}
            print(json.dumps(result), file=results)


if __name__ == "__main__":
    main()
