"""A request that has passed intake."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tilewise.intake.grammar import Guide
from tilewise.intake.planning import PlannedImage, Scope
from tilewise.sampling_params import RequestOutputKind, SamplingParams


@dataclass(frozen=True, eq=False)
class PlacedImage:
    image: PlannedImage
    start: int  # where its plan's tokens begin in the prompt

    @cached_property
    def places(self) -> list[int]:
        """Where each of its rows goes in the prompt."""
        plan = self.image.plan
        return [self.start + offset for offset, token in enumerate(plan.tokens) if token == plan.row_token]


@dataclass(frozen=True, eq=False)
class Request:
    prompt: str | None
    tokens: list[int]
    images: tuple[PlacedImage, ...]
    positions: NDArray[np.int64] | None  # [tokens, axes], for RoPE; None if they just count up
    scope: Scope
    params: SamplingParams
    max_length: int  # of the prompt and an answer together
    end_tokens: frozenset[int]  # the model's own, or none under `ignore_eos`
    bad_words: tuple[tuple[int, ...], ...]
    guide: Guide | None  # at the start of its grammar; each answer takes a copy

    @property
    def streams(self) -> bool:
        """Whether someone waits for each token."""
        return self.params.output_kind is not RequestOutputKind.FINAL_ONLY


def rope_positions(length: int, images: Sequence[PlacedImage]) -> NDArray[np.int64] | None:  # [length, axes]
    planned = [(placed.start, own) for placed in images if (own := placed.image.plan.positions()) is not None]
    if not planned:
        return None
    positions = np.repeat(np.arange(length)[:, None], planned[0][1].shape[1], axis=1)
    for start, own in planned:
        positions[start : start + len(own)] = positions[start, 0] + own
        positions[start + len(own) :] += own.max() + 1 - len(own)
    return positions
