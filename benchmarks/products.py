"""Milliseconds for one 4096 by 4096 layer on bfloat16 inputs, in each form that its weights can take."""

import timeit
from functools import partial

import torch

import tilewise_kernels as kernels
from tilewise_kernels.quantized import FLOAT8, INT4, Coding, QuantizedMatrix, prepare, to_int8

SIDE, ROWS, DTYPE = 4096, (1, 8, 32, 256), torch.bfloat16
CPU = torch.device("cpu")
COPIES = 16  # used in turn, so that the weights come from memory as a model's do


def coded(coding, group):
    codes = torch.randint(1, 2 ** (coding.bits - 1) - 1, (SIDE, SIDE), dtype=torch.uint8)
    scales = torch.ones(SIDE, SIDE // group, dtype=DTYPE)
    return QuantizedMatrix(coding, codes, scales, codes.new_zeros(scales.shape), torch.arange(SIDE) // group)


def layer(weights):
    if isinstance(weights, QuantizedMatrix):
        return prepare(weights, None, DTYPE, CPU)
    return partial(kernels.linear, weight=kernels.pack_weight(weights, None))


def milliseconds(layers, rows):
    x = torch.randn(rows, SIDE, dtype=DTYPE)
    return min(timeit.repeat(lambda: [each(x) for each in layers], number=1, repeat=5)) / len(layers) * 1000


def main():
    weight = torch.randn(SIDE, SIDE, dtype=DTYPE)
    forms = {
        "bfloat16": weight,
        "int4, groups of 128": coded(INT4, 128),
        "A table of 16 levels, as nf4": coded(Coding(4, tuple(level / 16 for level in range(16))), 64),
        "float8": coded(FLOAT8, SIDE),
        "int8": to_int8(weight, CPU, round_inputs=False),
        "int8, with 8-bit inputs": to_int8(weight, CPU, round_inputs=True),
    }
    print(f"| Weights, by rows of inputs | {' | '.join(map(str, ROWS))} | Memory |\n{'|---' * (len(ROWS) + 2)}|")
    for name, weights in forms.items():
        layers = [layer(weights) for _ in range(COPIES)]
        times = " | ".join(f"{milliseconds(layers, rows):.2f}" for rows in ROWS)
        print(f"| {name} | {times} | {getattr(layers[0], 'nbytes', weight.nbytes) / weight.nbytes:.0%} |")


if __name__ == "__main__":
    main()
