"""The bookkeeping of the paged KV cache, and the prefix cache in it. Integers only."""

from collections import OrderedDict
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Block:
    id: int
    users: int = 0
    filled: int = 0  # tokens computed, by whichever of its users got there first
    key: bytes | None = None  # set while others can find it


class BlockPool:
    """A block gets its key as soon as its tokens are known, so requests in flight share it before it is filled."""

    def __init__(self, capacity: int, block_size: int, soft_limit: int) -> None:
        """Beyond `soft_limit`, idle blocks are used again before fresh ones, until half as many are left idle."""
        self.capacity, self.block_size, self._soft_limit = capacity, block_size, soft_limit
        self.used = 0
        self._by_key: dict[bytes, Block] = {}
        self._idle: OrderedDict[Block, None] = OrderedDict()  # least recently used first
        self._empty: list[int] = []
        self._touched = 0  # a CPU commits a block's memory at its first use, so new ids come last

    @property
    def free(self) -> int:
        return self.capacity - self.used

    def find(self, key: bytes) -> Block | None:
        return self._by_key.get(key)

    def publish(self, block: Block, key: bytes) -> None:
        if block.key is None and self._by_key.setdefault(key, block) is block:
            block.key = key

    def forget(self, block: Block) -> None:
        if block.key is not None:
            del self._by_key[block.key]
        block.key = None

    def allocate(self) -> Block:
        """One must be `free`."""
        spare = self._touched >= self._soft_limit and len(self._idle) > self._soft_limit // 2
        if not self._empty and (spare or self._touched == self.capacity):
            self._discard(self._idle.popitem(last=False)[0])
        elif not self._empty:
            self._empty.append(self._touched)
            self._touched += 1
        return self.share(Block(self._empty.pop()))

    def share(self, block: Block) -> Block:
        if block.users == 0:
            self._idle.pop(block, None)
            self.used += 1
        block.users += 1
        return block

    def release(self, block: Block) -> None:
        block.users -= 1
        if block.users > 0:
            return
        self.used -= 1
        if block.key is None or block.filled < self.block_size:
            self._discard(block)
        else:
            self._idle[block] = None

    def _discard(self, block: Block) -> None:
        self.forget(block)
        self._empty.append(block.id)
