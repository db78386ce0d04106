"""The loop. Each step encodes some tiles, runs some tokens, and reports what came of them."""

import random
import threading
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

from torch import Tensor

from tilewise.contract.errors import InputError, RequestError
from tilewise.contract.plan import ImageEmbeddings
from tilewise.contract.processor import MultiModalProcessor
from tilewise.engine.blocks import BlockPool
from tilewise.engine.generation import Generation
from tilewise.engine.image_queue import ImageQueue
from tilewise.engine.isolation import isolate
from tilewise.engine.scheduler import Chunk, Scheduler
from tilewise.engine.stats import Stats
from tilewise.intake.planning import PlannedImage
from tilewise.intake.request import Request
from tilewise.intake.tokenizer import PromptTokenizer
from tilewise.outputs import CompletionOutput, RequestOutput
from tilewise.runner.runner import Runner
from tilewise.runner.sampler import Drawn, sample

type Work = Request | PlannedImage  # an image alone is one to embed
type Result = RequestOutput | ImageEmbeddings | RequestError  # a RequestOutput holds only what is new

_FEW = 4
_NOTHING_TO_DRAW = "no token can be drawn: the sampling parameters forbid them all, or the input overflows the dtype"


def is_last(result: Result) -> bool:
    return not isinstance(result, RequestOutput) or result.finished


@dataclass(frozen=True)
class Limits:
    sequences: int
    adapters: int
    tokens: int  # in a step
    tokens_after_tiles: int | None  # of prompts, in a step whose streams have waited for tiles already; None for any
    patches: int  # in a step
    patches_while_streaming: int | None  # more are spread over steps, layer by layer; None for any
    image_window: int  # rows of the images in progress
    image_cache_bytes: int
    image_threads: int
    block_size: int
    blocks: int
    soft_blocks: int  # the pool's soft limit
    prefix_caching: bool
    overlap: bool  # launch each step before fetching the last one's tokens
    draft_tokens: int  # the most to guess ahead; none with `overlap`


class _Launched(NamedTuple):
    by_row: dict[int, Chunk[Generation]]  # the chunks that draw, by their first row of logits
    logits: Tensor


class Engine:
    """One thread drives it. Others may only set `wake`."""

    def __init__(
        self,
        processor: MultiModalProcessor[Any, Any],
        tokenizer: PromptTokenizer,
        runner: Runner,
        workers: Executor,
        limits: Limits,
        seed: int | None,
    ) -> None:
        self.limits = limits
        self.wake = threading.Event()  # ends a step's wait for images
        self._processor, self._tokenizer, self._runner = processor, tokenizer, runner
        self._seeds = random.Random(seed)
        self._stats = Stats(total_blocks=limits.blocks)
        self._workers = workers
        runner.allocate(limits.blocks, limits.block_size)
        self.reset()

    def reset(self) -> None:
        """Forgets all requests and caches. It is the way back from a step that was interrupted at an unknown point."""
        limits = self.limits
        self._scheduler = Scheduler[Generation](
            BlockPool(limits.blocks, limits.block_size, limits.soft_blocks),
            max_sequences=limits.sequences,
            max_adapters=limits.adapters,
            token_budget=limits.tokens,
            prefix_caching=limits.prefix_caching,
        )
        self._images = ImageQueue(
            self._processor,
            self._runner,
            self._workers,
            self._stats,
            self.wake.set,
            patch_budget=limits.patches,
            window=limits.image_window,
            cache_bytes=limits.image_cache_bytes,
        )
        self._requests: dict[str, list[Generation]] = {}
        self._to_embed: dict[PlannedImage, str] = {}
        self._drawn: list[tuple[list[Generation], Drawn]] = []
        self._results: list[tuple[str, Result]] = []

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._to_embed or self._results)

    def stats(self) -> Stats:
        scheduler = self._scheduler
        return replace(
            self._stats,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            used_blocks=scheduler.pool.used,
        )

    def check(self) -> None:
        """Raises `EngineDeadError` if the device or a rank is lost."""
        self._runner.check_device()

    def close(self) -> None:
        self._runner.close()

    def add(self, request_id: str, work: Work) -> None:
        if isinstance(work, PlannedImage):
            self._to_embed[work] = request_id
            return
        seed = self._seeds.getrandbits(63) if work.params.seed is None else work.params.seed
        generations = [Generation(request_id, work, i, seed + i, self._tokenizer) for i in range(work.params.n)]
        self._requests[request_id] = generations
        for generation in generations:
            self._scheduler.add(generation)

    def abort(self, request_id: str) -> None:
        for generation in self._requests.get(request_id, []):
            if not generation.finished:
                self._report(generation, generation.abort())

    def step(self) -> list[tuple[str, Result]]:
        """Raises only if the device is lost. If all work waits for images to be cut, so does this."""
        preemptions_before = self._scheduler.preemptions
        self._scheduler.admit()
        self._advance_images()
        self._draft()
        encoded = self._images.encoded
        chunks = self._scheduler.schedule(self._images.ready, self._prompt_budget(encoded))
        idle = not (chunks or self._drawn or self._results or encoded)

        launched: list[_Launched] = []
        for chunk, error in isolate(partial(self._forward, launched), chunks):
            self._fail(chunk.sequence.request_id, error)
        # The device is busy with this step while the last one's tokens arrive, and they are here before the next draw.
        self._collect()
        for by_row, logits in launched:
            self._draw_all(by_row, logits)

        if idle and self._images.unfinished:
            self.wake.wait()
            self.wake.clear()
        self._stats.steps += not idle
        self._stats.preemptions += self._scheduler.preemptions - preemptions_before
        results, self._results = self._results, []
        return results

    def _advance_images(self) -> None:
        in_prompts = (generation.request.images[at].image for generation, at in self._scheduler.wanted_images())
        streaming = any(generation.request.streams for generation in self._scheduler.running)
        pace = self.limits.patches_while_streaming if streaming else None
        for image, error in self._images.advance(chain(in_prompts, self._to_embed), pace).items():
            if image in self._to_embed:
                self.check()
                self._results.append((self._to_embed.pop(image), RequestError.wrap(error)))
            for generation in list(self._scheduler.running):
                if any(placed.image is image for placed in generation.request.images):
                    self._fail(generation.request_id, error)
        for image in self._images.finished:
            if image in self._to_embed:
                rows = self._runner.download(self._images.ready[image.key])
                self._results.append((self._to_embed.pop(image), ImageEmbeddings(rows, image.source.size)))

    def _prompt_budget(self, encoded: bool) -> int:
        """How many tokens of prompts a stream may wait for in this step."""
        if not encoded or self.limits.tokens_after_tiles is None:
            return self.limits.tokens
        # After the last tiles, prompts can have the next step to themselves.
        return self.limits.tokens_after_tiles if self._images.unfinished else 0

    def _draft(self) -> None:
        """A few streams leave the device waiting on memory, so guessed tokens run almost free. Many do not."""
        running = self._scheduler.running
        if self.limits.draft_tokens and len(running) <= _FEW:
            for generation in running:
                generation.guess(self.limits.draft_tokens)

    def _forward(self, launched: list[_Launched], chunks: list[Chunk[Generation]]) -> None:
        pieces = [chunk.sequence.piece(chunk, self._images.ready) for chunk in chunks]
        logits, scores = self._runner.forward(pieces)
        for chunk in chunks:
            self._scheduler.commit(chunk)
        for index, scored in scores.items():
            chunks[index].sequence.score_prompt(scored)
        rows = accumulate((piece.logits for piece in pieces), initial=0)
        by_row = {row: chunk for row, chunk, piece in zip(rows, chunks, pieces, strict=False) if piece.logits}
        launched.append(_Launched(by_row, logits))

    def _draw_all(self, by_row: dict[int, Chunk[Generation]], logits: Tensor) -> None:
        """Draws a token for each chunk, and one more from the next row for as long as its guesses come true."""
        running = self._scheduler.running
        while by_row := {row: chunk for row, chunk in by_row.items() if chunk.sequence in running}:
            for (_, chunk), error in isolate(partial(self._draw, logits), list(by_row.items())):
                self._fail(chunk.sequence.request_id, error)
            if self.limits.overlap:
                return
            self._collect()
            by_row = {row + 1: more for row, chunk in by_row.items() if (more := chunk.sequence.confirm(chunk))}
            for chunk in by_row.values():
                self._scheduler.commit(chunk)

    def _draw(self, logits: Tensor, by_row: list[tuple[int, Chunk[Generation]]]) -> None:
        drawing = [chunk.sequence for _, chunk in by_row]
        drawn = sample(logits, [row for row, _ in by_row], [generation.draw() for generation in drawing])
        self._drawn.append((drawing, drawn))
        if self.limits.overlap:
            for generation, token in zip(drawing, drawn.tokens.split(1), strict=True):
                generation.pending, generation.pending_token = True, token

    def _collect(self) -> None:
        drawn, self._drawn = self._drawn, []
        for generations, tokens in drawn:
            for generation, scored in zip(generations, self._runner.fetch(tokens), strict=True):
                if generation.finished:
                    continue
                if scored is None:
                    self._distrust(generation)
                else:
                    self._stats.generated_tokens += 1
                    self._report(generation, generation.accept(scored))

    def _distrust(self, generation: Generation) -> None:
        """Its logits are not finite. Attention spreads a NaN to earlier tokens of a chunk, which others may share.

        So its blocks leave the cache, and if another may have filled them, it gets one more try with its own.
        """
        for block in generation.blocks:
            self._scheduler.pool.forget(block)
        if generation.reads_cache and (generation.cached or generation.preempted):
            generation.start_over()
            self._scheduler.preempt(generation)
        else:
            self._fail(generation.request_id, InputError(_NOTHING_TO_DRAW))

    def _report(self, generation: Generation, delta: CompletionOutput) -> None:
        request, siblings = generation.request, self._requests[generation.request_id]
        first, finished = siblings[0], generation.finished and all(sibling.finished for sibling in siblings)
        if generation.finished:
            self._scheduler.remove(generation)
        if finished:
            del self._requests[generation.request_id]
            self._stats.prompt_tokens += first.prompt_length
            self._stats.cached_tokens += first.cached
        output = RequestOutput(
            generation.request_id,
            request.prompt,
            request.tokens,
            first.prompt_logprobs,
            [delta],
            finished,
            first.cached,
        )
        self._results.append((generation.request_id, output))

    def _fail(self, request_id: str, error: Exception) -> None:
        self.check()
        if generations := self._requests.pop(request_id, None):
            self._results.append((request_id, RequestError.wrap(error)))
            for generation in generations:
                generation.finished = True
                self._scheduler.remove(generation)
