"""A request that has passed intake."""

from dataclasses import dataclass
from functools import cached_property

from tilewise.intake.grammar import Guide
from tilewise.intake.planning import PlannedImage
from tilewise.sampling_params import SamplingParams


@dataclass(frozen=True, eq=False)
class PlacedImage:
    image: PlannedImage
    start: int  # where its plan's tokens begin in the prompt

    @cached_property
    def positions(self) -> list[int]:
        """Where each of its rows goes in the prompt."""
        plan = self.image.plan
        return [self.start + offset for offset, token in enumerate(plan.tokens) if token == plan.row_token]


@dataclass(frozen=True, eq=False)
class Request:
    prompt: str | None
    tokens: list[int]
    images: tuple[PlacedImage, ...]
    salt: bytes  # part of every cache key
    params: SamplingParams
    max_length: int  # of the prompt and an answer together
    end_tokens: frozenset[int]  # the model's own, or none under `ignore_eos`
    bad_words: tuple[tuple[int, ...], ...]
    guide: Guide | None  # at the start of its grammar; each answer takes a copy
