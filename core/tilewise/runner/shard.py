"""One rank's part of the model, on its device. All ranks call the same methods in the same order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import tilewise_kernels as kernels
from tilewise.contract.checkpoint import Checkpoint
from tilewise.contract.errors import RequestError
from tilewise.contract.geometry import Size
from tilewise.contract.jagged import Jagged, Tiles
from tilewise.contract.spec import ModelSpec, VisionModel
from tilewise.engine_args import EngineArgs
from tilewise.intake.lora import Adapter
from tilewise.layers.decoder import ImageRows
from tilewise.layers.sharding import Rank
from tilewise.layers.vit import ViT
from tilewise.runner import capture, memory
from tilewise.runner.adapter_weights import AdapterWeights
from tilewise.runner.adapters import Adapters
from tilewise.runner.device import any_shape_attention, choose_dtype, upload
from tilewise.runner.encoding import Encoding, Part
from tilewise.runner.graphs import DecodeGraphs, VisionGraphs
from tilewise.runner.group import Group
from tilewise.runner.tapes import DecoderTapes
from tilewise.runner.weights import Model, load_checkpoint


class Batch(NamedTuple):
    """What every rank must know of a step. Sequences come end to end."""

    starts: list[int]
    lengths: list[int]
    tables: list[list[int]]
    adapters: list[bytes | None]
    positions: NDArray[np.int64]  # [tokens, axes]
    places: list[int]  # of the tokens that take image rows


class Shard:
    """Methods that may fail for one request's sake return the error, so that the ranks stay in step."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: ModelSpec,
        args: EngineArgs,
        context: int,
        device: torch.device,
        group: Group,
    ) -> None:
        self.device, self.dtype, self.group = device, choose_dtype(args.dtype, device), group
        self._spec, self._context, self._config = spec, context, spec.decoder
        self.model = Model(spec, context, group.rank)
        self.weight_bytes, self._weight_names = load_checkpoint(self.model, checkpoint, spec, args, self.dtype, device)
        self._heap = memory.Heap()
        self.adapters = Adapters(self.model)
        self._heads, self._kv_heads = map(len, group.rank.heads(spec.decoder.heads, spec.decoder.kv_heads))
        self._scale, self._shift = (values.to(device) for values in spec.processor.hf.normalization())
        self._cache: kernels.KVCache | None = None
        self._states = torch.empty(0)  # the last step's, for `logits`
        self._batch: Batch | None = None

        recorder = None if args.enforce_eager else capture.recorder(device)
        self._graph_budget = memory.graph_budget(device) if recorder else 0
        self._vision_graphs = recorder and VisionGraphs(recorder, self._graph_budget, self.model.vision)
        self._decode_graphs: DecodeGraphs | None = None
        taped = device.type == "cpu" and not args.enforce_eager
        self._towers = [module for module in self.model.vision.modules() if isinstance(module, ViT)]
        self._tower_tapes = {tower: kernels.Tapes(3) for tower in self._towers if taped}  # a whole run, and its halves
        self._encoding: Encoding | None = None
        self.most_parts = max([1, *(tower.config.layers for tower in self._towers)])
        self._decodes_by_tape = taped and group.count == 1
        self._tapes: DecoderTapes | None = None

    @property
    def graph_bytes(self) -> int:
        """Graphs are captured while serving, so this much is set aside for them."""
        return self._graph_budget * (1 + self._decodes_by_graph)

    @property
    def _decodes_by_graph(self) -> bool:
        """NCCL's abort can wait for graphs that hold its collectives, and then a lost rank would hang the others."""
        return self._graph_budget > 0 and self.group.count == 1

    def block_bytes(self, block_size: int) -> int:
        """Rank 0 has the most KV heads."""
        config = self._config
        return kernels.KVCache.block_bytes(config.layers, block_size, self._kv_heads, config.head_dim, self.dtype)

    def usable_memory(self, utilization: float) -> int:
        """The least of any rank. On a CPU they draw on one memory."""
        least = min(self.group.gather_objects(memory.usable(self.device, utilization)), default=0)
        return least // self.group.count if self.device.type == "cpu" else least

    def allocate(self, blocks: int, block_size: int) -> None:
        config = self._config
        self._cache = self._decode_graphs = self._tapes = None  # they point into the old cache
        recorder = capture.recorder(self.device) if self._decodes_by_graph else None
        blocks += recorder is not None  # for their padding
        self._cache = kernels.KVCache(
            config.layers, blocks, block_size, self._kv_heads, config.head_dim, self.dtype, self.device
        )
        if recorder:
            sizes = {"heads": self._heads, "axes": config.position_axes, "context": self._context}
            self._decode_graphs = DecodeGraphs(recorder, self._graph_budget, self.model.decoder, self._cache, **sizes)
        if self._decodes_by_tape:
            self._tapes = DecoderTapes(self.model.decoder, self._cache, self._heads)

    def load_adapter(self, adapter: Adapter, evicted: bytes | None) -> Exception | None:
        def load() -> None:
            weights = AdapterWeights(adapter, self._spec.weights(self._weight_names), self.dtype, self.device)
            self.adapters.add(adapter.key, weights.updates(Model(self._spec, self._context, self.group.rank)))

        if evicted:
            del self.adapters.updates[evicted]
            if self._tapes:
                self._tapes.forget(evicted)
        return next(filter(None, self._gather(self._attempt(load), lambda _: None)), None)

    def vision(self, adapter: bytes | None) -> VisionModel[Any]:
        """With this adapter applied, until the next call of any method."""
        self.adapters.rows = {adapter: slice(None)} if adapter else {}
        for tower, tapes in self._tower_tapes.items():
            tower.tapes = None if adapter else tapes
        return self.model.vision

    @torch.inference_mode()
    def encode(
        self, pixels: Sequence[NDArray[np.generic]], adapter: bytes | None, part: Part
    ) -> list[Jagged | Exception | None]:
        """Each rank encodes the tiles that it is given with the first part, if any. Rank 0 gets the features of all."""
        if part.number == 1:
            self._encoding = Encoding(partial(self._encode, pixels, adapter), self._towers, part.of) if pixels else None
        self.vision(adapter)
        with any_shape_attention(self.device):
            own = self._attempt(self._encoding.advance) if self._encoding else None
        if own is not None:
            self._encoding = None
        self._heap.after_work()
        layouts = self._gather(own, lambda features: features and (features.values.shape, features.offsets))
        if self.group.index > 0 and isinstance(own, Jagged):
            self.group.send(own.values, 0)
        gathered = [own]
        for sender, layout in enumerate(layouts[1:], 1):
            if isinstance(layout, tuple):
                layout = Jagged(self.group.receive(self._empty(*layout[0]), sender), layout[1])
            gathered.append(layout)
        return gathered

    @torch.inference_mode()
    def forward(self, batch: Batch, ids: Tensor | None = None, rows: Tensor | None = None) -> None:
        """Only rank 0 is given the token ids and the image rows."""
        ids = torch.empty(len(batch.positions), dtype=torch.int64, device=self.device) if ids is None else ids
        self.group.broadcast(ids)
        images = None
        if batch.places:
            rows = self._empty(len(batch.places), self._config.row_width) if rows is None else rows
            images = ImageRows(upload(batch.places, self.device), self.group.broadcast(rows))
        self._batch = batch
        self._route(slice(None))
        self._states = self._decode(batch, ids, images)

    @torch.inference_mode()
    def logits(self, rows: list[int]) -> Tensor:  # float32 [rows, vocabulary], on rank 0
        """Of these tokens of the last step, in ascending order."""
        self._route(rows)
        states = self._states if len(rows) == len(self._states) else self._states[upload(rows, self.device)]
        logits, group = self.model.decoder.logits(states), self.group
        if group.index > 0:
            group.send(logits, 0)
        elif group.count > 1:
            widths = [len(Rank(index, group.count).split(self._config.vocabulary)) for index in range(group.count)]
            others = [group.receive(self._empty(len(rows), widths[index]), index) for index in range(1, group.count)]
            logits = torch.cat([logits, *others], dim=1)
        return logits.float()

    def _decode(self, batch: Batch, ids: Tensor, images: ImageRows | None) -> Tensor:
        """By a GPU's graph or a CPU's tape where one serves the step, and otherwise eagerly."""
        assert self._cache is not None
        plain = not self.adapters.rows
        graphs = self._decode_graphs if plain and not images and len(ids) == len(batch.starts) else None
        if graphs and (states := graphs.run(ids, batch.positions, batch.starts, batch.tables)) is not None:
            return states
        paged = kernels.PagedBatch.build(self._cache, self._heads, batch.starts, batch.lengths, batch.tables)
        positions = upload(batch.positions, self.device)
        tapes = self._tapes if len(set(batch.adapters)) == 1 else None
        if tapes and (states := tapes.run(ids, positions, images, paged, batch.adapters[0])) is not None:
            return states
        with any_shape_attention(self.device):
            return self.model.decoder(ids, positions, images, self._cache, paged)

    def _encode(self, pixels: Sequence[NDArray[np.generic]], adapter: bytes | None) -> Jagged:
        vision, size = self.model.vision, self._spec.processor.patch_size
        on_device = (upload(tile, self.device, tile.dtype) for tile in map(torch.from_numpy, pixels))
        patches = Jagged.of([kernels.patchify(tile, size, self._scale, self._shift, self.dtype) for tile in on_device])
        grids = tuple(Size(tile.shape[1], tile.shape[0]).grid(size) for tile in pixels)
        encode = self._vision_graphs.run if self._vision_graphs and not adapter else vision.encode
        features = encode(Tiles(patches.values, patches.offsets, grids))
        if len(features) != len(pixels):
            raise ValueError(f"the plugin encoded {len(pixels)} tiles into {len(features)} items")
        return features.with_values(features.values.to(self.dtype))

    def _route(self, tokens: list[int] | slice) -> None:
        """Tells the adapters which of these tokens are theirs."""
        assert self._batch is not None
        keys, lengths = self._batch.adapters, self._batch.lengths
        masks = {key: np.repeat([own == key for own in keys], lengths)[tokens] for key in dict.fromkeys(keys) if key}
        self.adapters.rows = {
            key: slice(None) if mask.all() else upload(mask.nonzero()[0], self.device) for key, mask in masks.items()
        }

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def _attempt[T](self, work: Callable[[], T]) -> T | Exception:
        try:
            return work()
        except Exception as error:
            return error if self.group.index == 0 else RequestError.wrap(error)  # which is sure to pickle

    def _gather[T](self, outcome: T | Exception, describe: Callable[[T], object]) -> list[Any]:
        return self.group.gather_objects(outcome if isinstance(outcome, Exception) else describe(outcome))
