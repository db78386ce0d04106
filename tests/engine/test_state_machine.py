"""The scheduler, the block pool and the image queue, against a device that checks every read."""

from collections import Counter
from concurrent.futures import Future
from types import SimpleNamespace

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tilewise import EngineDeadError
from tilewise.contract import ImagePlan, Size
from tilewise.engine.blocks import BlockPool
from tilewise.engine.image_queue import ImageQueue
from tilewise.engine.scheduler import Scheduler
from tilewise.engine.sequence import Sequence, Span
from tilewise.engine.stats import Stats
from tilewise.intake.planning import PlannedImage, Scope
from tilewise.runner.encoding import WHOLE

ROW = 9
BROKEN = 7
# An image is a tuple of tiles. A tile is a number: its colour, its width in patches, and its one row.
IMAGES = [(1,), (2, 1), (1, 1, 3), (5,), (2, 3, 4, 1), (3, BROKEN)]
prompts = st.lists(st.one_of(st.integers(0, 1), st.sampled_from(IMAGES)), min_size=1, max_size=7)


class Processor:
    patch_size = 1

    def tiles(self, image, plan):
        return [torch.full((1, tile, 3), tile, dtype=torch.uint8) for tile in image]


class Runner:
    most_parts = 3

    def __init__(self):
        self.encoded, self.begun = [], None

    def encode(self, pixels, adapter=None, part=WHOLE):
        tiles = [tile.shape[1] for tile in pixels]
        begun, self.begun = self.begun, None
        if part.number > 1 and begun != (tiles, part.number - 1, part.of):
            raise EngineDeadError("parts out of order")  # which is not taken for one tile's fault
        if BROKEN in tiles and part.number == min(2, part.of):
            raise RuntimeError("a broken tile")
        self.encoded += tiles
        self.begun = tiles, *part
        return [torch.tensor([tile]) for tile in tiles if part.number == part.of]

    def arrange(self, features, plan, adapter):
        return torch.cat(features)


class Workers:
    """Finishes its jobs only when told to, and in any order."""

    def __init__(self):
        self.jobs = []

    def submit(self, function, *arguments):
        self.jobs.append((Future(), function, arguments))
        return self.jobs[-1][0]

    def finish(self, index):
        future, function, arguments = self.jobs.pop(index % len(self.jobs))
        if future.set_running_or_notify_cancel():
            future.set_result(function(*arguments))


class WatchedPool(BlockPool):
    most_used = 0

    def share(self, block):
        super().share(block)
        self.most_used = max(self.most_used, self.used)
        return block


def planned(tiles, salt):
    plan = ImagePlan(tuple(Size(tile, 1) for tile in tiles), (ROW,) * len(tiles), ROW)
    return PlannedImage(SimpleNamespace(decode=lambda: tiles), plan, sum(tiles), Scope(salt), salt + bytes(tiles))


class Machine(RuleBasedStateMachine):
    @initialize(
        block_size=st.integers(1, 4),
        tokens=st.integers(12, 40),
        soft_limit=st.integers(0, 20),
        sequences=st.integers(1, 5),
        token_budget=st.integers(1, 12),
        patch_budget=st.integers(1, 8),
        window=st.integers(1, 30),
        cache_bytes=st.sampled_from([0, 2200, 10**6]),
        caching=st.booleans(),
        overlap=st.booleans(),
    )
    def start(
        self,
        block_size,
        tokens,
        soft_limit,
        sequences,
        token_budget,
        patch_budget,
        window,
        cache_bytes,
        caching,
        overlap,
    ):
        self.size, self.soft_limit, self.sequences, self.overlap = block_size, soft_limit, sequences, overlap
        self.token_budget, self.patch_budget, self.window = token_budget, patch_budget, window
        self.pool = WatchedPool(tokens // block_size, block_size, soft_limit)
        self.scheduler = Scheduler(
            self.pool, max_sequences=sequences, max_adapters=1, token_budget=token_budget, prefix_caching=caching
        )
        self.runner, self.workers = Runner(), Workers()
        self.queue = ImageQueue(
            Processor(),
            self.runner,
            self.workers,
            Stats(),
            lambda: None,
            patch_budget=patch_budget,
            window=window,
            cache_bytes=cache_bytes,
        )
        self.kv = {}  # (block, offset) -> the salt and all the content up to there
        self.live = {}  # sequence -> its images and its content
        self.drawn = []
        self.sent = []

    @rule(prompt=prompts, answer=st.integers(1, 10), salt=st.sampled_from([b"a", b"a", b"b"]), reads=st.booleans())
    def add(self, prompt, answer, salt, reads):
        tokens, content, spans, images = [], [], [], []
        for part in prompt:
            if isinstance(part, tuple):
                images.append(planned(part, salt))
                spans.append(Span(len(tokens), len(tokens) + len(part), images[-1].key))
            tokens += [ROW] * len(part) if isinstance(part, tuple) else [part]
            content += [-tile for tile in part] if isinstance(part, tuple) else [part]
        context = self.pool.capacity * self.size
        if len(tokens) < context:
            sequence = Sequence(tokens, tuple(spans), salt, min(context, len(tokens) + answer), reads, salt)
            self.live[sequence] = SimpleNamespace(images=images, content=content, ran=set())
            self.scheduler.add(sequence)
            self.sent.append(prompt)

    @precondition(lambda self: self.sent)
    @rule(index=st.integers(0, 9), more=st.lists(st.integers(0, 1), max_size=4), answer=st.integers(1, 10))
    def add_one_that_begins_alike(self, index, more, answer):
        self.add(self.sent[index % len(self.sent)] + more, answer, b"a", True)

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 9))
    def abort(self, index):
        self.remove(list(self.live)[index % len(self.live)])

    @precondition(lambda self: self.workers.jobs)
    @rule(index=st.integers(0, 9))
    def finish_cutting(self, index):
        self.workers.finish(index)

    @rule(count=st.integers(1, 4), pace=st.sampled_from([None, 2, 3]))
    def run(self, count, pace):
        for _ in range(count):
            self.step(pace)

    def step(self, pace=None):
        self.scheduler.admit()
        self.runner.encoded = []
        failed = self.queue.advance((self.live[s].images[at] for s, at in self.scheduler.wanted_images()), pace)
        assert len(self.runner.encoded) == 1 or sum(self.runner.encoded) <= self.patch_budget
        assert all(BROKEN in image.source.decode() for image in failed)
        for sequence in [s for s, state in self.live.items() if failed.keys() & state.images]:
            self.remove(sequence)

        chunks = self.scheduler.schedule(self.queue.ready, 2 if self.runner.encoded else self.token_budget)
        assert sum(chunk.end - chunk.start for chunk in chunks) <= self.token_budget
        for chunk in chunks:
            self.compute(chunk)
        for chunk in chunks:
            self.scheduler.commit(chunk)
        drawing = [chunk.sequence for chunk in chunks if chunk.end == chunk.sequence.length]
        self.collect()
        self.drawn = [sequence for sequence in drawing if sequence in self.live]
        for sequence in self.drawn:
            sequence.pending = True
            self.live[sequence].content.append(len(sequence.tokens) % 2)
        if not self.overlap:
            self.collect()

    def compute(self, chunk):
        sequence, state = chunk.sequence, self.live[chunk.sequence]
        assert chunk.start < chunk.end <= sequence.length
        for position in range(chunk.end):
            slot = (sequence.table[position // self.size], position % self.size)
            expected = (sequence.salt, *state.content[: position + 1])
            if position < chunk.start:
                assert self.kv[slot] == expected
                continue
            for span in sequence.spans:
                if span.start <= position < span.end:
                    assert -self.queue.ready[span.key][position - span.start] == state.content[position]
            self.kv[slot] = expected
            state.ran.add(position)
        if not sequence.reads_cache:
            assert state.ran.issuperset(range(chunk.end))

    def collect(self):
        for sequence in self.drawn:
            sequence.tokens.append(len(sequence.tokens) % 2)
            sequence.pending = False
            if sequence in self.live and len(sequence.tokens) == sequence.max_length:
                self.remove(sequence)
        self.drawn = []

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.live[sequence]

    @invariant()
    def no_block_leaks_or_has_two_owners(self):
        users = Counter(block for sequence in self.live for block in sequence.blocks)
        assert all(block.users == count for block, count in users.items())
        assert len({block.id for block in users}) == len(users) == self.pool.used
        assert all(block.id < self.pool.capacity for block in users)

    @invariant()
    def every_limit_holds(self):
        assert len(self.scheduler.running) <= self.sequences
        assert len({sequence.adapter for sequence in self.scheduler.running}) <= 1
        assert self.pool._touched <= max(self.soft_limit, self.pool.most_used + self.soft_limit // 2)
        window = [job.image.load for job in self.queue._jobs.values()]
        assert len(window) == 1 or sum(window) <= self.window

    def teardown(self):
        """No request starves: left alone, all of them finish, and the whole pool can be had again."""
        if not hasattr(self, "live"):
            return
        for _ in range(60 * len(self.live)):
            if self.live:
                self.step()
            while self.workers.jobs:
                self.workers.finish(0)
        assert not self.live
        assert len({self.pool.allocate().id for _ in range(self.pool.capacity)}) == self.pool.capacity


TestNoLeakNoStarvationNoBudgetExceeded = Machine.TestCase
TestNoLeakNoStarvationNoBudgetExceeded.settings = settings(
    max_examples=150, stateful_step_count=40, derandomize=True, deadline=None, database=None
)
