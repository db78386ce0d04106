"""The memory that the costliest step takes, beside the weights and the caches."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from tilewise.contract.errors import RequestError
from tilewise.contract.spec import ModelSpec
from tilewise.engine.engine import Engine, Limits, Work
from tilewise.intake.intake import Intake
from tilewise.intake.prompts import TextPrompt, TokensPrompt
from tilewise.layers import ViT
from tilewise.runner import memory
from tilewise.runner.runner import SCORED_AT_ONCE, Runner
from tilewise.sampling_params import RequestOutputKind, SamplingParams

_SLACK = 2**28  # for the kernels' workspaces, which grow with the context up to a bound, and for fragmentation
_SMALLER = "if memory ran out, lower max_num_batched_patches or max_num_batched_tokens"
_COSTLIEST = SamplingParams(
    max_tokens=1, top_p=0.9, repetition_penalty=1.1, logprobs=0, output_kind=RequestOutputKind.FINAL_ONLY
)


class _AtOnce(Executor):
    """With threads, the first step would see only the images that happen to be cut, and might not be full."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*arguments, **named))
        return future


def estimate_step(spec: ModelSpec, intake: Intake, dtype: torch.dtype, limits: Limits) -> int:
    """A generous guess that runs nothing."""
    config, patches = spec.decoder, max(limits.patches, intake.planner.largest_tile)
    with torch.device("meta"):
        towers = [module.config for module in spec.vision().modules() if isinstance(module, ViT)]
    parts = [(limits.tokens, config.hf.intermediate_size, config.width)]
    parts += [(patches, tower.mlp_width, tower.width) for tower in towers] or [(patches, *parts[0][1:])]
    activations = max(rows * (3 * inner + 12 * width) for rows, inner, width in parts) * dtype.itemsize
    sampling = max(limits.sequences, SCORED_AT_ONCE) * config.vocabulary * 4 * 8
    return activations + sampling + _waiting_bytes(spec, dtype, limits) + _SLACK


def profile_step(spec: ModelSpec, intake: Intake, runner: Runner, limits: Limits) -> int:
    """Serves the costliest load that one step can admit, as ordinary requests to an ordinary engine."""
    loads = [list(_images(intake, limits)), list(_texts(intake, limits))]
    needs = [[len(getattr(work, "tokens", ())) // limits.block_size + 2 for work in load] for load in loads]
    # Where a small device cannot hold a whole load, neither will the real cache, so no fuller step can come.
    affordable = runner.usable_memory(0.75) // runner.block_bytes
    blocks = max(min(max(map(sum, needs)), affordable), *chain.from_iterable(needs))
    trial = replace(limits, blocks=blocks, image_cache_bytes=0, prefix_caching=False)
    engine = Engine(spec.processor, intake.tokenizer, runner, _AtOnce(), trial, seed=0)

    def serve() -> None:
        for load in loads:
            for index, work in enumerate(load):
                engine.add(str(index), work)
            while engine.busy:
                for _, result in engine.step():
                    if isinstance(result, RequestError):
                        raise RuntimeError(f"the profiling run failed: {result}; {_SMALLER}") from result

    peak = memory.peak_during(runner.device, serve)
    runner.allocate(1, limits.block_size)
    return peak + _waiting_bytes(spec, runner.dtype, limits) + _SLACK


def _waiting_bytes(spec: ModelSpec, dtype: torch.dtype, limits: Limits) -> int:
    """The image window, whose features and rows may exist side by side."""
    return 2 * limits.image_window * spec.decoder.row_width * dtype.itemsize


def _images(intake: Intake, limits: Limits) -> Iterator[Work]:
    """Each of the plugin's dummy sizes, often enough to fill a step. Noise makes every tile different."""
    noise = np.random.default_rng(0)
    for size, options, patches in intake.planner.dummies if intake.max_images else []:
        settings = options.model_dump(exclude_unset=True, by_alias=True)
        for copy in range(-(-limits.patches // sum(patches))):
            pixels = noise.integers(0, 256, (size.height, size.width, 3), np.uint8)
            image = intake.image(pixels, settings)
            if copy > 0 or len(image.plan.tokens) + 2 >= intake.context:
                yield image  # as `embed_images` sends it, which takes neither a sequence nor room in the context
                continue
            data = {"image": pixels}
            prompt = TextPrompt(prompt=intake.placeholder, multi_modal_data=data, mm_processor_kwargs=settings)
            yield intake.request(prompt, _COSTLIEST)


def _texts(intake: Intake, limits: Limits) -> Iterator[Work]:
    """The most sequences and the most tokens in one step, with the first prompt as long as it can be."""
    token = min({1, 2} - set(intake.tokenizer.placeholder_ids))
    sequences = min(limits.sequences, limits.tokens)
    spare = limits.tokens - sequences
    for index in range(sequences):
        extra = max(0, min(spare, intake.context - 2))
        spare -= extra
        params = _COSTLIEST.model_copy(update={"prompt_logprobs": None if index else 0})
        yield intake.request(TokensPrompt(prompt_token_ids=[token] * (1 + extra)), params)
