"""What the scheduler knows of one answer in progress. Integers only."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewise.engine.blocks import Block


class Span(NamedTuple):
    """From an image's first row in the prompt to just past its last."""

    start: int
    end: int
    key: bytes


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the answer so far
    spans: tuple[Span, ...]
    salt: bytes
    max_length: int
    reads_cache: bool = True  # False where it must compute each position itself, as for its log-probability
    adapter: bytes | None = None

    prompt_length: int = field(init=False)
    pending: bool = False  # a further token has been drawn, but is still on the device
    draft: list[int] = field(default_factory=list)  # guesses at the next tokens, to run if there is room
    computed: int = 0  # leading tokens whose keys and values are in `blocks`
    cached: int = 0  # prompt tokens that it did not have to compute
    preempted: bool = False
    blocks: list[Block] = field(default_factory=list)
    table: list[int] = field(default_factory=list)  # the ids of `blocks`
    _keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    def attach(self, block: Block) -> None:
        self.blocks.append(block)
        self.table.append(block.id)

    def block_key(self, index: int, block_size: int) -> bytes:
        """A hash of the block before it, its tokens, and the images that overlap it."""
        while len(self._keys) <= index:
            start = len(self._keys) * block_size
            end = start + block_size
            digest = hashlib.sha256(self._keys[-1] if self._keys else self.salt)
            digest.update(array("q", self.tokens[start:end]))
            for span in self.spans:
                if span.start < end and start < span.end:
                    digest.update(span.start.to_bytes(8) + span.key)
            self._keys.append(digest.digest())
        return self._keys[index]
