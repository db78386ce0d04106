"""The engine's one way to the model, on however many ranks. Nothing outside this package moves a tensor."""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from tilewise.contract.checkpoint import Checkpoint
from tilewise.contract.errors import EngineDeadError, InputError
from tilewise.contract.jagged import Jagged
from tilewise.contract.plan import ImageEmbeddings, ImagePlan
from tilewise.contract.spec import ModelSpec, VisionModel
from tilewise.engine_args import EngineArgs
from tilewise.intake.lora import Adapter
from tilewise.runner.device import choose_device, choose_dtype, make_current, upload
from tilewise.runner.encoding import WHOLE, Part
from tilewise.runner.ranks import Ranks
from tilewise.runner.sampler import Drawn, Scored, Scores
from tilewise.runner.shard import Batch, Shard
from tilewise.runner.step import Piece

SCORED_AT_ONCE = 64  # prompt positions; each takes a row as long as the vocabulary


class Runner:
    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec, args: EngineArgs, context: int) -> None:
        self.device, self.config = choose_device(args.device), spec.decoder
        # On other machines, "auto" could mean another precision.
        args = args.model_copy(update={"dtype": choose_dtype(args.dtype, self.device)})
        self._ranks = Ranks(args, context, self.device)
        try:
            self._shard = Shard(checkpoint, spec, args, context, self.device, self._ranks.group)
            self._ranks.connect()
        except BaseException:
            self.close()
            raise
        self.dtype, self.block_bytes = self._shard.dtype, self._shard.block_bytes(args.block_size)
        self.weight_bytes, self.graph_bytes = self._shard.weight_bytes, self._shard.graph_bytes
        self.most_parts = self._shard.most_parts  # that an encoding has work for
        self._max_adapters = args.max_loras
        self._adapters: OrderedDict[bytes, None] = OrderedDict()  # loaded, least recently used first
        self._unfit: LRUCache[bytes, str] = LRUCache(256)  # why an adapter cannot load, so that it is read only once

    def close(self) -> None:
        self._ranks.close()

    def usable_memory(self, utilization: float) -> int:
        return self._ranks.call(self._shard.usable_memory, utilization)

    def allocate(self, blocks: int, block_size: int) -> None:
        self._ranks.call(self._shard.allocate, blocks, block_size)

    def check_device(self) -> None:
        """Tells a request's failure from the loss of a rank or of the device, after which every operation fails."""
        self._ranks.check()
        try:
            if self.device.type == "cuda":
                # A wait for the whole device is an error while another engine captures a graph on it.
                torch.cuda.current_stream(self.device).record_event().synchronize()
        except RuntimeError as error:
            raise EngineDeadError(f"the device is lost: {error}") from error

    @torch.inference_mode()
    def encode(self, pixels: Sequence[Tensor], adapter: Adapter | None = None, part: Part = WHOLE) -> list[Tensor]:
        """Each tile's features, in memory of their own so that a cache can hold one without the rest.

        Only the last part gives any. Parts come in order, with the same tiles, and a first part drops what was begun.
        """
        make_current(self.device)
        self._load([adapter])
        shares: list[list[int]] = [[] for _ in range(self._ranks.group.count)]
        for index in range(len(pixels)):
            min(shares, key=lambda share: sum(pixels[at].numel() for at in share)).append(index)
        each = [[pixels[index].numpy() for index in share if part.number == 1] for share in shares]
        features: dict[int, Tensor] = {}
        by_rank = self._ranks.call(self._shard.encode, _key(adapter), part, each=each)
        for share, encoded in zip(shares, by_rank, strict=True):
            if isinstance(encoded, Exception):
                raise encoded
            if encoded is not None:
                features |= zip(share, encoded, strict=True)
        return [features[index].clone() for index in sorted(features)]

    @torch.inference_mode()
    def arrange(self, features: Sequence[Tensor], plan: ImagePlan, adapter: Adapter | None = None) -> Tensor:
        rows, planned = self._vision(adapter).arrange(Jagged.of(features), plan), [plan.rows, self.config.row_width]
        if list(rows.shape) != planned:
            raise ValueError(f"the plugin arranged {list(rows.shape)}, but planned {planned}")
        return rows

    @torch.inference_mode()
    def take_embeddings(self, item: ImageEmbeddings, adapter: Adapter | None = None) -> Tensor:
        vision = self._vision(adapter)
        values = upload(item.values.flatten(0, -2), self.device, self.dtype)
        return values if values.shape[1] == self.config.row_width else vision.project(values)

    @torch.inference_mode()
    def forward(self, pieces: Sequence[Piece]) -> tuple[Tensor, dict[int, dict[int, Scored]]]:
        """The logits that the pieces want, and the scores of any targets, by piece and position."""
        make_current(self.device)
        self._load({piece.adapter for piece in pieces})
        lengths = [piece.length for piece in pieces]
        offsets = [0, *accumulate(lengths)]
        self._launch(pieces, lengths, offsets)
        scores = {index: self._score(piece, offsets[index]) for index, piece in enumerate(pieces) if piece.targets}
        wanted = [row for piece, end in zip(pieces, offsets[1:], strict=True) for row in range(end - piece.logits, end)]
        logits = self._ranks.call(self._shard.logits, wanted) if wanted else torch.empty(0, self.config.vocabulary)
        return logits, scores

    def fetch(self, drawn: Drawn) -> list[Scored | None]:
        """NCCL returns from a collective that lost a rank without an error, so such a step's tokens are noise."""
        tokens = drawn.fetch()
        self._ranks.check()
        return tokens

    def download(self, rows: Tensor) -> Tensor:
        """A copy on the host, which the caller may change."""
        return rows.to("cpu", copy=True)

    def _launch(self, pieces: Sequence[Piece], lengths: list[int], offsets: list[int]) -> None:
        shifts = np.repeat(
            [piece.start + piece.shift - at for piece, at in zip(pieces, offsets, strict=False)], lengths
        )
        positions = np.repeat((np.arange(offsets[-1]) + shifts)[:, None], self.config.position_axes, axis=1)
        tokens: list[int] = []
        pending: dict[int, Tensor] = {}
        rows: list[Tensor] = []
        places: list[int] = []
        for piece, offset in zip(pieces, offsets, strict=False):
            tokens += piece.tokens
            if piece.pending is not None:
                pending[len(tokens)] = piece.pending
                tokens.append(0)
            if piece.positions is not None:
                positions[offset : offset + len(piece.positions)] = piece.positions
            for values, at in piece.rows:
                rows.append(values)
                places += (index - piece.start + offset for index in at)
        ids = upload(tokens, self.device)
        if pending:
            ids[upload(list(pending), self.device)] = torch.cat(list(pending.values()))
        starts, tables = [piece.start for piece in pieces], [piece.table for piece in pieces]
        batch = Batch(starts, lengths, tables, [_key(piece.adapter) for piece in pieces], positions, places)
        self._ranks.call(self._shard.forward, batch, only=(ids, torch.cat(rows) if rows else None))

    def _score(self, piece: Piece, offset: int) -> dict[int, Scored]:
        rows, tokens = [at - piece.start + offset for at in piece.targets], list(piece.targets.values())
        scored: list[Scored] = []
        for first in range(0, len(rows), SCORED_AT_ONCE):
            some = slice(first, first + SCORED_AT_ONCE)
            logits = self._ranks.call(self._shard.logits, rows[some])
            scored += Scores.of(logits, upload(tokens[some], self.device), piece.top).fetch()
        return dict(zip(piece.targets, scored, strict=True))

    def _load(self, adapters: Collection[Adapter | None]) -> None:
        """The scheduler sees to it that no more are wanted at once than may be loaded."""
        for adapter in sorted(filter(None, adapters), key=lambda adapter: adapter.key not in self._adapters):
            if adapter.key in self._unfit:
                raise InputError(self._unfit[adapter.key])
            if adapter.key not in self._adapters:
                evicted = self._adapters.popitem(last=False)[0] if len(self._adapters) >= self._max_adapters else None
                if error := self._ranks.call(self._shard.load_adapter, adapter, evicted):
                    if isinstance(error, InputError):
                        self._unfit[adapter.key] = str(error)
                    raise error
            self._adapters[adapter.key] = None
            self._adapters.move_to_end(adapter.key)

    def _vision(self, adapter: Adapter | None) -> VisionModel[Any]:
        make_current(self.device)
        self._load([adapter])
        return self._shard.vision(_key(adapter))


def _key(adapter: Adapter | None) -> bytes | None:
    return adapter.key if adapter else None
