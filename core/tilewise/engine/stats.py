"""What an engine has done, and how full it is."""

from dataclasses import dataclass


@dataclass
class Stats:
    # Totals since the start.
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens that the prefix cache supplied
    generated_tokens: int = 0
    images: int = 0  # whose rows were needed; those that are in flight together count once
    image_cache_hits: int = 0
    tiles: int = 0  # of the images that missed the cache
    tiles_encoded: int = 0  # the others were equal to an earlier tile
    preemptions: int = 0

    # At present.
    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    total_blocks: int = 0
    seconds_in_step: float = 0.0  # for `AsyncLLM`: how long the present step has run, in the slowest replica
