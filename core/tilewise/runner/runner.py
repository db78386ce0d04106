"""The model on its device. Nothing outside this package moves a tensor."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

import tilewise_kernels as kernels
from tilewise.contract.checkpoint import Checkpoint
from tilewise.contract.errors import EngineDeadError
from tilewise.contract.geometry import Size
from tilewise.contract.jagged import Jagged, Tiles
from tilewise.contract.plan import ImageEmbeddings, ImagePlan
from tilewise.contract.spec import ModelSpec
from tilewise.engine_args import EngineArgs
from tilewise.runner.device import choose_device, choose_dtype, upload
from tilewise.runner.sampler import Scored, Scores
from tilewise.runner.step import Piece
from tilewise.runner.weights import Model, WeightFiles, load_weights, randomize

SCORED_AT_ONCE = 64  # prompt positions; each takes a row as long as the vocabulary


class Runner:
    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec, args: EngineArgs, context: int) -> None:
        self.device = choose_device(args.device)
        self.dtype = choose_dtype(args.dtype, self.device)
        self.config = spec.decoder
        self.model = Model(spec, context)
        self.weight_bytes = sum(weight.numel() for weight in self.model.parameters()) * self.dtype.itemsize
        if args.load_format == "dummy":
            randomize(self.model, self.dtype, self.device)
        else:
            load_weights(self.model, spec, WeightFiles(checkpoint.weight_files()), self.dtype, self.device)
        self._patch_size = spec.processor.patch_size
        self._scale, self._shift = (values.to(self.device) for values in spec.processor.hf.normalization())
        self._cache: kernels.KVCache | None = None

    def block_bytes(self, block_size: int) -> int:
        config = self.config
        return kernels.KVCache.block_bytes(config.layers, block_size, config.kv_heads, config.head_dim, self.dtype)

    def allocate(self, blocks: int, block_size: int) -> None:
        config, self._cache = self.config, None
        self._cache = kernels.KVCache(
            config.layers, blocks, block_size, config.kv_heads, config.head_dim, self.dtype, self.device
        )

    def check_device(self) -> None:
        """Tells a request's failure from the loss of the device, after which every operation fails."""
        try:
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
        except RuntimeError as error:
            raise EngineDeadError(f"the device is lost: {error}") from error

    @torch.inference_mode()
    def encode(self, pixels: Sequence[Tensor]) -> list[Tensor]:  # uint8 [height, width, 3] each
        """Each tile's features, in memory of their own so that a cache can hold one without the rest."""
        size = self._patch_size
        on_device = (upload(tile, self.device, torch.uint8) for tile in pixels)
        patches = Jagged.of([kernels.patchify(tile, size, self._scale, self._shift, self.dtype) for tile in on_device])
        grids = tuple(Size(tile.shape[1], tile.shape[0]).grid(size) for tile in pixels)
        features = self.model.vision.encode(Tiles(patches.values, patches.offsets, grids))
        if len(features) != len(pixels):
            raise ValueError(f"the plugin encoded {len(pixels)} tiles into {len(features)} items")
        return [tile.clone() for tile in features]

    @torch.inference_mode()
    def arrange(self, features: Sequence[Tensor], plan: ImagePlan) -> Tensor:  # [plan.rows, width]
        rows = self.model.vision.arrange(Jagged.of(features), plan)
        if rows.shape != (plan.rows, self.config.width):
            raise ValueError(f"the plugin arranged {list(rows.shape)}, but planned {[plan.rows, self.config.width]}")
        return rows

    @torch.inference_mode()
    def take_embeddings(self, item: ImageEmbeddings) -> Tensor:  # [item.rows, width]
        values = upload(item.values.flatten(0, -2), self.device, self.dtype)
        return values if values.shape[1] == self.config.width else self.model.vision.project(values)

    @torch.inference_mode()
    def forward(self, pieces: Sequence[Piece]) -> tuple[Tensor, dict[int, dict[int, Scored]]]:
        """The logits of each piece that is `last`, and the scores of any targets, by piece and position."""
        assert self._cache is not None
        starts, lengths = [piece.start for piece in pieces], [piece.length for piece in pieces]
        offsets = [0, *accumulate(lengths)]
        positions = np.arange(offsets[-1]) + np.repeat(np.subtract(starts, offsets[:-1]), lengths)
        batch = kernels.PagedBatch.build(self._cache, self.config.heads, starts, lengths, [p.table for p in pieces])
        states = self.model.decoder(self._embed(pieces, offsets), torch.from_numpy(positions), self._cache, batch)

        scores = {i: self._score(p, states[offsets[i] : offsets[i + 1]]) for i, p in enumerate(pieces) if p.targets}
        lasts = [end - 1 for piece, end in zip(pieces, offsets[1:], strict=True) if piece.last]
        if len(lasts) < len(states):
            states = states[upload(lasts, self.device)]
        return self.model.decoder.logits(states), scores

    def _embed(self, pieces: Sequence[Piece], offsets: Sequence[int]) -> Tensor:  # [tokens, width]
        tokens: list[int] = []
        pending: dict[int, Tensor] = {}
        rows: list[Tensor] = []
        places: list[int] = []
        for piece, offset in zip(pieces, offsets, strict=False):
            tokens += piece.tokens
            if piece.pending is not None:
                pending[len(tokens)] = piece.pending
                tokens.append(0)
            for values, positions in piece.rows:
                rows.append(values)
                places += (position - piece.start + offset for position in positions)
        ids = upload(tokens, self.device)
        if pending:
            ids[upload(list(pending), self.device)] = torch.cat(list(pending.values()))
        embedded = self.model.decoder.embed_tokens(ids)
        if rows:
            embedded[upload(places, self.device)] = torch.cat(rows)
        return embedded

    def _score(self, piece: Piece, states: Tensor) -> dict[int, Scored]:
        rows = upload([position - piece.start for position in piece.targets], self.device)
        tokens = upload(list(piece.targets.values()), self.device)
        scored: list[Scored] = []
        for some_rows, some_tokens in zip(rows.split(SCORED_AT_ONCE), tokens.split(SCORED_AT_ONCE), strict=True):
            scored += Scores.of(self.model.decoder.logits(states[some_rows]), some_tokens, piece.top).fetch()
        return dict(zip(piece.targets, scored, strict=True))
