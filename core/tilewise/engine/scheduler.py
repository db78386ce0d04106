"""Which tokens run in the next step. Integers only: no tensor, no model."""

from collections import OrderedDict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import islice

from tilewise.engine.blocks import Block, BlockPool
from tilewise.engine.sequence import Sequence

_MOST_PASSED = 128  # bounds the search of a long queue


@dataclass(slots=True, eq=False)
class Chunk[S: Sequence]:
    sequence: S
    start: int
    end: int
    drafted: int = 0  # guessed tokens that run after `end`; those that prove right are committed one by one


class Scheduler[S: Sequence]:
    """First come, first served. The oldest sequence is never preempted, so every sequence finishes.

    A sequence is admitted with the blocks for its whole prompt. It then runs as far as its images are ready.
    """

    def __init__(
        self, pool: BlockPool, *, max_sequences: int, max_adapters: int, token_budget: int, prefix_caching: bool
    ) -> None:
        self.pool = pool
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.running: dict[S, None] = {}  # oldest first
        self.preemptions = 0
        self._held_up: S | None = None
        self._held_up_by: set[S] = set()
        self._max_sequences, self._token_budget, self._prefix_caching = max_sequences, token_budget, prefix_caching
        self._max_adapters, self._block_size = max_adapters, pool.block_size

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        for block in reversed(sequence.blocks):  # so that a prefix outlives its continuations in the cache
            self.pool.release(block)
        sequence.blocks, sequence.table, sequence.computed = [], [], 0

    def preempt(self, sequence: S) -> None:
        """It is the next to be admitted, and is then computed again."""
        self.remove(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)
        sequence.preempted = True
        self.preemptions += 1

    def admit(self) -> None:
        passed = 0
        while len(self.running) < self._max_sequences and passed < min(len(self.waiting), _MOST_PASSED):
            sequence = next(islice(self.waiting, passed, None))
            if sequence.adapter and not self._adapter_fits(sequence, first=passed == 0):
                passed += 1
                continue
            shared = self._shared_prefix(sequence)
            own = -(-sequence.length // self._block_size) - len(shared)
            # Each running sequence keeps room for its next block, or it would soon preempt the newcomer.
            if own + sum(block.users == 0 for block in shared) + len(self.running) > self.pool.free:
                return
            del self.waiting[sequence]
            self.running[sequence] = None
            for block in shared:
                sequence.attach(self.pool.share(block))
            for _ in range(own):
                sequence.attach(self.pool.allocate())
            self._publish(sequence, len(shared), len(sequence.blocks))
            self._skip_computed(sequence)

    def wanted_images(self) -> Iterator[tuple[S, int]]:
        """The spans that running sequences have yet to compute, most urgent first."""
        for sequence in self.running:
            if sequence.computed < sequence.prompt_length:
                self._skip_computed(sequence)
                yield from ((sequence, at) for at, span in enumerate(sequence.spans) if span.end > sequence.computed)

    def schedule(self, ready: Container[bytes], beside_streams: int) -> list[Chunk[S]]:
        """Streams go first, and prompts share the rest of the budget: at most `beside_streams` if a stream waits on it.

        `ready` has the images whose rows are at hand.
        """
        chunks: list[Chunk[S]] = []
        prefills: list[S] = []
        for sequence in list(self.running):
            start, length = sequence.computed, sequence.length
            if sequence not in self.running or length >= sequence.max_length:
                continue
            if start < sequence.prompt_length or start + 1 < length:
                prefills.append(sequence)
            elif len(chunks) < self._token_budget and self._make_room(sequence, length):
                chunks.append(Chunk(sequence, start, length))

        budget = min(self._token_budget - len(chunks), beside_streams) if chunks else self._token_budget
        writing: set[Block] = set()
        for sequence in prefills:
            if budget == 0:
                break
            self._skip_computed(sequence)
            start = sequence.computed
            if sequence.blocks[start // self._block_size] in writing:
                continue  # another sequence computes these very tokens now
            blocked = (span.start for span in sequence.spans if span.end > start and span.key not in ready)
            end = min(next(blocked, sequence.length), start + budget)
            if end > start:
                chunks.append(Chunk(sequence, start, end))
                writing.update(sequence.blocks[start // self._block_size : -(-end // self._block_size)])
                budget -= end - start
        for chunk in chunks:
            if chunk.sequence.draft and chunk.start >= chunk.sequence.prompt_length:
                budget -= self._add_draft(chunk, budget)
        return chunks

    def commit(self, chunk: Chunk[S]) -> None:
        """Records that a chunk has been launched. The device runs steps in order, so later ones may rely on it."""
        sequence, size = chunk.sequence, self._block_size
        sequence.computed = chunk.end
        for index in range(chunk.start // size, -(-chunk.end // size)):
            block = sequence.blocks[index]
            block.filled = max(block.filled, min(size, chunk.end - index * size))
        if chunk.start % size == 0:  # by now the tokens of the block before are all on the host
            self._publish(sequence, max(0, chunk.start // size - 1), chunk.start // size)

    def _adapter_fits(self, sequence: S, *, first: bool) -> bool:
        """Others may pass a sequence that waits for an adapter's place, until those that held it up are done."""
        adapters = {running.adapter for running in self.running} - {None}
        fits = sequence.adapter in adapters or len(adapters) < self._max_adapters
        if not first:
            return fits and not self._held_up_by.isdisjoint(self.running)
        if not fits and sequence is not self._held_up:
            self._held_up, self._held_up_by = sequence, {running for running in self.running if running.adapter}
        return fits

    def _shared_prefix(self, sequence: S) -> list[Block]:
        """The block with the last token is never shared, since that token must run to give logits."""
        shared: list[Block] = []
        if self._prefix_caching and sequence.reads_cache:
            for index in range((len(sequence.tokens) - 1) // self._block_size):
                block = self.pool.find(sequence.block_key(index, self._block_size))
                if block is None:
                    break
                shared.append(block)
        return shared

    def _publish(self, sequence: S, first: int, last: int) -> None:
        # A sequence that needs logits from a block keeps it private until it has run it, or another might run it first.
        private = len(sequence.tokens) - 1 if sequence.reads_cache else 0
        if self._prefix_caching:
            for index in range(first, min(last, max(private, sequence.computed) // self._block_size)):
                self.pool.publish(sequence.blocks[index], sequence.block_key(index, self._block_size))

    def _skip_computed(self, sequence: S) -> None:
        """Moves past the tokens that other users of its blocks have computed."""
        start, size = sequence.computed, self._block_size
        index = start // size
        while sequence.blocks[index].filled == size:
            index += 1
        sequence.computed = index * size + sequence.blocks[index].filled
        if not sequence.preempted:
            sequence.cached += sequence.computed - start

    def _add_draft(self, chunk: Chunk[S], budget: int) -> int:
        """A guess takes only what is left over: it never preempts."""
        sequence = chunk.sequence
        room = (len(sequence.blocks) + self.pool.free) * self._block_size
        if chunk.end == sequence.length:
            chunk.drafted = min(len(sequence.draft), budget, min(room, sequence.max_length - 1) - chunk.end)
            self._make_room(sequence, chunk.end + chunk.drafted)
        return chunk.drafted

    def _make_room(self, sequence: S, length: int) -> bool:
        """Preempts the youngest sequences until this one has its blocks. False if it had to go itself."""
        while len(sequence.blocks) * self._block_size < length:
            if self.pool.free:
                sequence.attach(self.pool.allocate())
                continue
            victim = next(reversed(self.running))
            self.preempt(victim)
            if victim is sequence:
                return False
        return True
