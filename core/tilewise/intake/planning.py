"""From an image's header to its plan and its cache key."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cachetools import cached

from tilewise.contract.errors import InputError
from tilewise.contract.geometry import Size
from tilewise.contract.plan import ImageEmbeddings, ImagePlan, Options, Slot
from tilewise.contract.spec import ModelSpec
from tilewise.intake import embeddings
from tilewise.intake.images import ImageSource, open_image
from tilewise.intake.lora import Adapter
from tilewise.validation import explained


@dataclass(frozen=True)
class LowDetail:
    """An image that gets the family's cheap plan, if that is cheaper."""

    image: object


@dataclass(frozen=True)
class Scope:
    """Whose work may be shared: that of requests with the same `cache_salt` and the same adapter."""

    salt: bytes  # a hash of both, which is part of every cache key
    adapter: Adapter | None = None

    @staticmethod
    def of(cache_salt: object, adapter: Adapter | None) -> "Scope":
        if not isinstance(cache_salt, str | None):
            raise InputError(f"cache_salt is a string, not {type(cache_salt).__name__}")
        return Scope(hashlib.sha256(ascii((cache_salt, adapter and adapter.key)).encode()).digest(), adapter)


@dataclass(frozen=True, eq=False)
class PlannedImage:
    source: ImageSource | ImageEmbeddings
    plan: ImagePlan
    load: int  # what it takes of the engine's window of images, in rows
    scope: Scope
    key: bytes


class Planner:
    def __init__(self, spec: ModelSpec, defaults: Mapping[str, Any] | None) -> None:
        self.processor = spec.processor
        self._widths = [width for width in (spec.decoder.row_width, spec.feature_width) if width]
        self._defaults = defaults or {}
        asked, own = (self._dummy_plans(options) for options in (self.options(None), self.processor.options_type()))
        # A request may undo the engine's options, unless that takes larger tiles and so more memory in a step.
        areas = [max(tile.area for *_, plan in plans for tile in plan.tiles) for plans in (asked, own)]
        plans = asked + own if self._defaults and areas[1] <= areas[0] else asked
        self.dummies = [(size, options, plan.patches(self.processor.patch_size)) for size, options, plan in plans]
        self.most_rows = max(plan.rows for *_, plan in plans)
        self.most_patches = max(sum(patches) for *_, patches in self.dummies)
        self.largest_tile = max(max(patches) for *_, patches in self.dummies)

    def _dummy_plans(self, options: Options) -> list[tuple[Size, Options, ImagePlan]]:
        slot = Slot(0, 1, options)
        return [(size, options, self.processor.plan(size, slot)) for size in self.processor.dummy_sizes(options)]

    def rows_for(self, patches: int) -> int:
        """About how many rows of features so many patches become."""
        return -(-patches * self.most_rows // self.most_patches)

    def options(self, given: Mapping[str, Any] | None) -> Options:
        if not isinstance(given, Mapping | None):
            raise InputError(f"mm_processor_kwargs is a dict, not {type(given).__name__}")
        with explained(self.processor.options_type, "mm_processor_kwargs", InputError):
            return self.processor.options_type.model_validate({**self._defaults, **(given or {})})

    def plan(self, items: Sequence[object], options: Options, scope: Scope) -> list[PlannedImage]:
        planned = []
        open_once = cached({}, key=id)(open_image)  # a prompt may name one large file hundreds of times
        for index, item in enumerate(items):
            try:
                planned.append(self._plan(item, Slot(index, len(items), options), scope, open_once))
            except InputError as error:
                if len(items) == 1:
                    raise
                raise InputError(f"image {index}: {error}") from error
        return planned

    def _plan(
        self, item: object, slot: Slot[Options], scope: Scope, open_once: Callable[[object], ImageSource]
    ) -> PlannedImage:
        source: ImageSource | ImageEmbeddings
        if isinstance(item, ImageEmbeddings):
            source, digest = embeddings.checked(item, self._widths)
            if item.options:
                asked = slot.options.model_dump(exclude_unset=True, by_alias=True)
                slot = replace(slot, options=self.options({**asked, **item.options}))
            plan = self.processor.plan_embeddings(source, slot)
            if plan.rows != source.rows:
                raise InputError(
                    f"the embeddings have {source.rows} rows, but their image takes {plan.rows}; "
                    "give the size and the mm_processor_kwargs that they were made with"
                )
        elif isinstance(item, LowDetail):
            source = open_once(item.image)
            choices = (slot, replace(slot, options=self.processor.low_detail or slot.options))
            plans = (self.processor.plan(source.size, choice) for choice in choices)
            plan, digest = min(plans, key=lambda plan: plan.rows), source.digest
        else:
            source = open_once(item)
            plan, digest = self.processor.plan(source.size, slot), source.digest
        if plan.rows == 0:
            raise ValueError("the plugin planned no rows for the image")
        patches = plan.patches(self.processor.patch_size)
        if sum(patches) > self.most_patches or max(patches, default=0) > self.largest_tile:
            raise InputError(
                f"these options give the image {sum(patches)} patches, {max(patches)} in one tile, but memory was set "
                f"aside for {self.most_patches} and {self.largest_tile}; give them to the engine as mm_processor_kwargs"
            )
        key = hashlib.sha256(scope.salt + digest + repr(plan).encode()).digest()
        return PlannedImage(source, plan, max(plan.rows, self.rows_for(sum(patches))), scope, key)
