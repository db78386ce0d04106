"""The measurements of `gpu.py`. Each job has a process of its own, and prints a line of JSON for each finding."""

import io
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

MARK = "finding: "
ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
CONTEXT = 4096
QUESTION = "What is this? Look at the image and"

Findings = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Job:
    model: Path
    images: Path
    answer: int  # tokens in the longest answer

    def jpegs(self, kind: str) -> list[bytes]:
        return [file.read_bytes() for file in sorted(self.images.glob(f"{kind}-*.jpg"))]

    def answers(self, count: int) -> list[int]:
        """From a quarter of the longest answer up, with the same period as the images' sizes."""
        return [max(1, self.answer * (1 + index % 4) // 4) for index in range(count)]


def seconds(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if ON_GPU else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def median_seconds(work: Callable[[], object], repeats: int = 10) -> float:
    work()
    return statistics.median(seconds(lambda: [work() for _ in range(repeats)]) for _ in range(3)) / repeats


@contextmanager
def busy_share(finding: dict[str, Any]) -> Iterator[None]:
    """The driver's own figure: the share of the time in which some kernel was running."""
    if not (ON_GPU and shutil.which("nvidia-smi")):
        yield
        return
    card = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    command = ["nvidia-smi", "-i", card, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            yield
        finally:
            watcher.terminate()
        if samples := [int(word) for word in watcher.communicate()[0].split() if word.isdigit()]:
            finding["busy"] = statistics.mean(samples) / 100


def ceilings(job: Job) -> Findings:
    side = 8192 if ON_GPU else 256
    x, data = torch.randn(side, side, dtype=DTYPE, device=DEVICE), torch.randn(8 * side**2, device=DEVICE)
    yield {
        "row": "ceilings",
        "device": torch.cuda.get_device_name() if ON_GPU else "cpu",
        "torch": torch.__version__,
        "bytes_per_s": 2 * data.nbytes / median_seconds(partial(torch.empty_like(data).copy_, data)),
        "flop_per_s": 2 * side**3 / median_seconds(lambda: x @ x),
    }


def vision_attention(job: Job) -> Findings:
    """Shows whether one of torch's kernels should replace ours on this device."""
    import tilewise_kernels as kernels

    tiles, length = (16, 1024) if ON_GPU else (2, 64)
    offsets = tuple(range(0, (tiles + 1) * length, length))
    for head_dim in (64, 72, 80):
        qkv = torch.randn(offsets[-1], 3, 16, head_dim, dtype=DTYPE, device=DEVICE).unbind(1)
        stacked = [x.unflatten(0, (tiles, length)).transpose(1, 2) for x in qkv]
        ways = {
            "tilewise": partial(kernels.packed_attention, *qkv, offsets),
            "sdpa": partial(torch.nn.functional.scaled_dot_product_attention, *stacked),
        }
        if ON_GPU:
            from torch.nn.attention.varlen import varlen_attn

            bounds = torch.tensor(offsets, dtype=torch.int32, device=DEVICE)
            ways["varlen_attn"] = partial(varlen_attn, *qkv, bounds, bounds, length, length)
        flop = 4 * tiles * length**2 * 16 * head_dim
        rates = {f"{name}_flop_per_s": flop / median_seconds(way) for name, way in ways.items()}
        yield {"row": "vision attention", "head_dim": head_dim, **rates}


def tilewise(job: Job) -> Findings:
    from tilewise import LLM, EngineArgs, SamplingParams
    from tilewise.engine.startup import open_model
    from tilewise.runner.weights import Model

    llm = LLM(job.model, load_format="dummy", dtype=DTYPE, max_model_len=CONTEXT)
    spec = open_model(EngineArgs(model=job.model))[1]
    model, config = Model(spec, CONTEXT), spec.decoder
    layers = sum(parameter.numel() for parameter in model.decoder.layers.parameters())

    def prompts(images: list[Any]) -> list[Any]:
        return [{"prompt": llm.intake.placeholder + QUESTION, "multi_modal_data": {"image": x}} for x in images]

    def serve(asked: list[Any], answers: list[int]) -> float:
        llm.reset_prefix_cache()
        params = [SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True) for tokens in answers]
        return seconds(lambda: llm.generate(asked, params, use_tqdm=False))

    mixed, large = prompts(job.jpegs("mixed")), prompts(job.jpegs("large"))
    serve(mixed[:16], [4] * len(mixed[:16]))

    few, many = 8, 8 + 2 * job.answer
    serve([QUESTION], [few])
    step = (serve([QUESTION], [many]) - serve([QUESTION], [few])) / (many - few)
    read = layers + config.vocabulary * config.width + config.layers * config.kv_heads * config.head_dim * (few + many)
    yield {"row": "decode", "tokens_per_s": 1 / step, "bytes_per_s": read * DTYPE.itemsize / step}

    decoded = prompts([Image.open(io.BytesIO(data)).convert("RGB") for data in job.jpegs("mixed")[:32]])
    tower: Any = model.vision.tower
    weights, width = sum(p.numel() for p in tower.layers.parameters()), tower.embeddings.patch_embedding.weight.shape[0]
    flop = 0  # of the two stacks of layers, so a little less than was done
    for request in (llm.intake.request(prompt, SamplingParams()) for prompt in decoded):
        tokens, tiles = len(request.tokens), request.images[0].image.plan.patches(spec.processor.patch_size)
        flop += 2 * tokens * (layers + config.layers * config.heads * config.head_dim * tokens)
        flop += sum(2 * patches * (weights + 2 * len(tower.layers) * width * patches) for patches in tiles)
    yield {"row": "prefill", "flop_per_s": flop / serve(decoded, [1] * len(decoded))}

    captions = [max(1, job.answer // 8)] * len(large)
    for row, asked, answers in (("mixed", mixed, job.answers(len(mixed))), ("large", large, captions)):
        finding: dict[str, Any] = {"row": row, "requests": len(asked)}
        with busy_share(finding):
            finding["requests_per_s"] = len(asked) / serve(asked, answers)
        yield finding


def _random_model(job: Job) -> Any:
    import transformers as library

    with torch.device(DEVICE):
        config = library.AutoConfig.from_pretrained(job.model)
        return library.AutoModelForImageTextToText.from_config(config, dtype=DTYPE).eval()


def transformers(job: Job) -> Findings:
    """One batch of each size, for as long as that gets faster. Its decoding and tiling of images are not timed."""
    from tilewise.testing import TransformersReference

    model, reference, jpegs = _random_model(job), TransformersReference(job.model), job.jpegs("mixed")
    reference.processor.tokenizer.padding_side = "left"

    def generate(count: int, tokens: int) -> float:
        images = [[Image.open(io.BytesIO(data))] for data in jpegs[:count]]
        texts = [reference.placeholder + QUESTION] * count
        inputs = reference.processor(text=texts, images=images, padding=True, return_tensors="pt").to(DEVICE, DTYPE)
        return seconds(lambda: model.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens))

    generate(1, 2)
    count, best = min(8, len(jpegs)), 0.0
    while count <= len(jpegs):
        try:
            rate = count / generate(count, max(job.answers(count)))
        except torch.OutOfMemoryError:
            yield {"row": "mixed", "batch": count, "out_of_memory": True}
            return
        yield {"row": "mixed", "batch": count, "requests_per_s": rate}
        if rate < 1.1 * best:
            return
        count, best = 2 * count, rate


def save_weights(job: Job) -> Findings:
    with_weights = job.model.with_name("with-weights")
    _random_model(job).save_pretrained(with_weights)
    shutil.copytree(job.model, with_weights, dirs_exist_ok=True)
    yield from ()


def launch(job: Job) -> Findings:
    """From the start of this process, with weights that are read from files."""
    import psutil

    from tilewise import LLM, SamplingParams

    llm = LLM(job.model.with_name("with-weights"), dtype=DTYPE)
    prompt = {"prompt": llm.intake.placeholder + QUESTION, "multi_modal_data": {"image": job.jpegs("mixed")[0]}}
    llm.generate([prompt], SamplingParams(max_tokens=1), use_tqdm=False)
    yield {"row": "launch", "seconds": time.time() - psutil.Process().create_time()}


def _peer(job: Job, serve: Callable[[str, list[bytes], list[int]], object]) -> Findings:
    from tilewise.testing import TransformersReference

    text, jpegs = TransformersReference(job.model).placeholder + QUESTION, job.jpegs("mixed")
    serve(text, job.jpegs("large")[:2], [4, 4])  # other images than the timed ones, which a cache would keep
    taken = seconds(lambda: serve(text, jpegs, job.answers(len(jpegs))))
    yield {"row": "mixed", "requests_per_s": len(jpegs) / taken}


def vllm(job: Job) -> Findings:
    from vllm import LLM, SamplingParams

    llm = LLM(str(job.model), load_format="dummy", dtype="bfloat16", max_model_len=CONTEXT)

    def serve(text: str, jpegs: list[bytes], answers: list[int]) -> object:
        prompts = [{"prompt": text, "multi_modal_data": {"image": Image.open(io.BytesIO(data))}} for data in jpegs]
        return llm.generate(prompts, [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in answers])

    yield from _peer(job, serve)


def sglang(job: Job) -> Findings:
    from sglang import Engine

    def serve(text: str, jpegs: list[bytes], answers: list[int]) -> object:
        params = [{"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True} for tokens in answers]
        return engine.generate(prompt=[text] * len(jpegs), sampling_params=params, image_data=jpegs)

    with Engine(model_path=str(job.model), load_format="dummy", dtype="bfloat16", context_length=CONTEXT) as engine:
        yield from _peer(job, serve)


if __name__ == "__main__":
    jobs = (ceilings, vision_attention, tilewise, transformers, save_weights, launch, vllm, sglang)
    name, model, images, answer = sys.argv[1:]
    for found in {job.__name__: job for job in jobs}[name](Job(Path(model), Path(images), int(answer))):
        print(MARK + json.dumps(found), flush=True)
