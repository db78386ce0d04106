"""The way of an image: cut on a worker thread, encoded tile by tile within a budget, then arranged into rows."""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from tilewise.contract.plan import ImageEmbeddings
from tilewise.contract.processor import MultiModalProcessor
from tilewise.engine.isolation import isolate
from tilewise.engine.stats import Stats
from tilewise.intake.images import ImageSource
from tilewise.intake.lora import Adapter
from tilewise.intake.planning import PlannedImage
from tilewise.runner.encoding import WHOLE, Part
from tilewise.runner.runner import Runner


@dataclass(frozen=True, eq=False)
class _Tile:
    key: bytes
    pixels: Tensor  # [height, width, 3]
    patches: int
    adapter: Adapter | None


@dataclass(eq=False)
class _Job:
    image: PlannedImage
    tiles: Future[list[_Tile]] | None = None
    features: dict[bytes, Tensor] = field(default_factory=dict)  # by tile key
    rows: Tensor | None = None
    error: Exception | None = None


class _Cache(LRUCache[bytes, Tensor]):
    def __init__(self, limit: int) -> None:
        # An entry also costs its key and its tensor object.
        super().__init__(limit, getsizeof=lambda tensor: tensor.nbytes + 512)

    def offer(self, key: bytes, tensor: Tensor) -> None:
        if self.getsizeof(tensor) <= self.maxsize:
            self[key] = tensor


class ImageQueue:
    """Works on a window of the most urgent images, which bounds the pixels, features and rows that wait in memory.

    The window is drawn anew from the wanted images at each step. Nothing is reference-counted, so nothing can leak.
    """

    def __init__(
        self,
        processor: MultiModalProcessor[Any, Any],
        runner: Runner,
        workers: Executor,
        stats: Stats,
        wake: Callable[[], None],
        *,
        patch_budget: int,
        window: int,  # in rows
        cache_bytes: int,
    ) -> None:
        self._processor, self._runner, self._workers, self._stats, self._wake = processor, runner, workers, stats, wake
        self._patch_budget, self._window = patch_budget, window
        self._tile_cache, self._image_cache = _Cache(cache_bytes // 2), _Cache(cache_bytes // 2)
        self._jobs: dict[bytes, _Job] = {}
        self._batch: list[_Tile] = []  # that is begun, and takes more steps
        self._part = WHOLE  # the last one run
        self.encoded = False  # whether the last step spent time on tiles
        self.ready: dict[bytes, Tensor] = {}  # the rows of the window's finished images
        self.finished: list[PlannedImage] = []  # the wanted images that have those rows

    @property
    def unfinished(self) -> bool:
        """Whether an image's tiles are still to be cut or encoded. `wake` is called when they are cut."""
        return any(job.tiles for job in self._jobs.values())

    def advance(self, wanted: Iterable[PlannedImage], pace: int | None = None) -> dict[PlannedImage, Exception]:
        """Runs one step of vision work. Returns the images that failed; an equal image from elsewhere starts anew.

        Tiles that begin now take a step for every `pace` of their patches, or one step if it is None.
        """
        window = self._slide(wanted)
        cut = {job: tiles for job in self._jobs.values() if (tiles := self._cut_tiles(job))}
        self._encode(cut, pace)
        for job, tiles in cut.items():
            if job.error is None and all(tile.key in job.features for tile in tiles):
                features = [job.features[tile.key] for tile in tiles]
                self._finish(job, partial(self._runner.arrange, features, job.image.plan, job.image.scope.adapter))
                if job.rows is not None:
                    self._image_cache.offer(job.image.key, job.rows)
        failed = {job.image: job.error for job in self._jobs.values() if job.error}
        for image in failed:
            del self._jobs[image.key]
        self.ready = {key: job.rows for key, job in self._jobs.items() if job.rows is not None}
        self.finished = [image for image in window if image.key in self.ready]
        return failed

    def _slide(self, wanted: Iterable[PlannedImage]) -> list[PlannedImage]:
        window = []
        jobs: dict[bytes, _Job] = {}
        room = self._window
        for image in wanted:
            if image.key not in jobs:
                room -= image.load
                if room < 0 and jobs:
                    break
                jobs[image.key] = self._jobs.pop(image.key) if image.key in self._jobs else self._start(image)
            window.append(image)
        for unwanted in self._jobs.values():
            if unwanted.tiles:
                unwanted.tiles.cancel()
        self._jobs = jobs
        return window

    def _start(self, image: PlannedImage) -> _Job:
        job = _Job(image)
        if isinstance(image.source, ImageEmbeddings):
            self._finish(job, partial(self._runner.take_embeddings, image.source, image.scope.adapter))
            return job
        self._stats.images += 1
        job.rows = self._image_cache.get(image.key)
        if job.rows is None:
            job.tiles = self._workers.submit(_cut, self._processor, image.source, image)
            wake = self._wake
            job.tiles.add_done_callback(lambda _: wake())
        else:
            self._stats.image_cache_hits += 1
        return job

    def _cut_tiles(self, job: _Job) -> list[_Tile]:
        """Its tiles, if they are cut and not yet arranged."""
        if job.tiles is None or not job.tiles.done():
            return []
        try:
            return job.tiles.result()
        except Exception as error:
            job.error = error
            return []

    def _encode(self, cut: dict[_Job, list[_Tile]], pace: int | None) -> None:
        missing: dict[bytes, _Tile] = {}
        takers: dict[bytes, list[_Job]] = {}
        for job, tiles in cut.items():
            for tile in tiles:
                if tile.key in job.features:
                    continue
                if (features := self._tile_cache.get(tile.key)) is not None:
                    job.features[tile.key] = features
                else:
                    missing.setdefault(tile.key, tile)
                    takers.setdefault(tile.key, []).append(job)

        if any(tile.key in missing for tile in self._batch):
            batch, self._part = self._batch, Part(self._part.number + 1, self._part.of)
        else:
            batch, self._part = self._begin(missing.values(), pace)
        if self._batch and not batch:
            self._runner.encode([])  # which frees what was begun
        self._batch, self.encoded = [], bool(batch)

        def run(tiles: list[_Tile]) -> None:
            part = self._part if len(tiles) == len(batch) else WHOLE  # the halves of a batch that failed start over
            encoded = self._runner.encode([tile.pixels for tile in tiles], tiles[0].adapter, part)
            if part.number < part.of:
                self._batch = tiles
                return
            for tile, features in zip(tiles, encoded, strict=True):
                self._stats.tiles_encoded += 1
                self._tile_cache.offer(tile.key, features)
                for job in takers.get(tile.key, []):
                    job.features[tile.key] = features

        for _, alike in groupby(batch, lambda tile: tile.adapter):
            for tile, error in isolate(run, list(alike)):
                for job in takers.get(tile.key, []):
                    job.error = error

    def _begin(self, tiles: Iterable[_Tile], pace: int | None) -> tuple[list[_Tile], Part]:
        """A small tile never overtakes a large one. A batch in parts has one adapter, so it is one call."""
        batch: list[_Tile] = []
        patches = 0
        for tile in tiles:
            if batch and (patches + tile.patches > self._patch_budget or (pace and tile.adapter != batch[0].adapter)):
                break
            batch.append(tile)
            patches += tile.patches
        return batch, Part(1, min(-(-patches // pace), self._runner.most_parts)) if pace else WHOLE

    def _finish(self, job: _Job, make_rows: Callable[[], Tensor]) -> None:
        try:
            job.rows = make_rows()
        except Exception as error:
            job.error = error
        self._stats.tiles += len(job.image.plan.tiles)
        job.tiles, job.features = None, {}


def _cut(processor: MultiModalProcessor[Any, Any], source: ImageSource, image: PlannedImage) -> list[_Tile]:
    tiles = processor.tiles(source.decode(), image.plan)
    given = [(*tile.shape, tile.dtype) for tile in tiles]
    dtype = torch.float32 if tiles and tiles[0].is_floating_point() else torch.uint8
    planned = [(size.height, size.width, 3, dtype) for size in image.plan.tiles]
    if given != planned or not tiles:
        raise ValueError(f"the plugin cut the tiles {given}, but planned {planned}")
    cut = []
    for tile, patches in zip(tiles, image.plan.patches(processor.patch_size), strict=True):
        digest = hashlib.sha256(image.scope.salt + repr(tile.shape).encode())
        digest.update(tile.contiguous().numpy().data)
        cut.append(_Tile(digest.digest(), tile, patches, image.scope.adapter))
    return cut
