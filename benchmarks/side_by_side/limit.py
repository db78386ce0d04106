"""The least time that a job can take, from this machine's measured rates and SmolVLM-256M's arithmetic."""

import timeit

import torch

import tilewise_kernels as kernels

TILE_FLOP = 213e9
LAYER_WEIGHTS, OUTPUT_WEIGHTS = 106.2e6, 28.4e6


def measure_rates(dtype):
    """FLOP/s of a tower's product, and weights/s when one row meets more weights than any cache holds."""

    def seconds(rows, count):
        x, weight = (torch.ones(height, 3072, dtype=dtype) for height in (rows, 3072))
        weights = [kernels.pack_weight(weight.clone(), None, many_rows=rows > 1) for _ in range(count)]
        return min(timeit.repeat(lambda: [kernels.linear(x, weight) for weight in weights], number=1, repeat=20))

    return 2 * 1024 * 3072**2 / seconds(1024, 1), 16 * 3072**2 / seconds(1, 16)


def least_seconds(job, lengths, rates):
    """Each distinct image is encoded and prefilled once. Decoding is bound by memory or arithmetic, step by step."""
    flops, streamed = rates
    prompts = {ask["image"] or ask["prompt"]: length for ask, (length, _) in zip(job["asks"], lengths, strict=True)}
    tiles = sum(prompts[image] // 66 for image in {ask["image"] for ask in job["asks"]} if image)
    answers, weights = [length for _, length in lengths], LAYER_WEIGHTS + OUTPUT_WEIGHTS
    batches = (sum(length > step for length in answers) for step in range(1, max(answers)))
    decoding = sum(max(weights / streamed, 2 * weights * batch / flops) for batch in batches)
    return (tiles * TILE_FLOP + 2 * LAYER_WEIGHTS * sum(prompts.values())) / flops + decoding
