import math
from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewise_kernels as kernels
from tilewise_kernels.llvm import compiler, flash

pytestmark = pytest.mark.skipif(
    not (compiler.multiplies_bytes() and flash.pays(torch.bfloat16, 8)), reason="needs VNNI or AVX2"
)
ERROR = 0.02  # of a few roundings to 8 bits


def noise(tokens, head_dim=64, dtype=torch.float32):
    return torch.randn(tokens, 3, 2, head_dim, generator=torch.Generator().manual_seed(0)).to(dtype).unbind(1)


def error(got, q, k, v):
    exact = F.scaled_dot_product_attention(*(x.double().transpose(0, 1) for x in (q, k, v))).transpose(0, 1)
    return (got - exact).norm() / exact.norm()


@pytest.mark.parametrize(("head_dim", "dtype"), [(64, torch.bfloat16), (72, torch.bfloat16), (20, torch.float32)])
@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(st.lists(st.sampled_from([1, 2, 5, 63, 64, 65, 130, 300]), min_size=1, max_size=3))
def test_each_segment_is_attention_to_8_bits_and_the_same_as_alone(head_dim, dtype, lengths):
    offsets = (0, *accumulate(lengths))
    qkv = noise(offsets[-1], head_dim, dtype)
    got = kernels.packed_attention(*qkv, offsets, int8=True)
    for start, end in pairwise(offsets):
        own = [x[start:end] for x in qkv]
        assert error(got[start:end], *own) < ERROR
        assert got[start:end].equal(kernels.packed_attention(*own, (0, end - start), int8=True))
    assert max(lengths) == 1 or not got.equal(kernels.packed_attention(*qkv, offsets))


def test_a_bias_of_the_keys_and_a_large_column_of_values_cost_no_precision():
    q, k, v = noise(200)
    k[..., 3] += 500
    v[..., 5] *= 1000
    got = kernels.packed_attention(q, k, v, (0, 200), int8=True)
    got[..., 5] = v[..., 5] = 0
    assert error(got, q, k, v) < ERROR


@pytest.mark.parametrize("best", [0, 100, 199])
def test_a_key_that_outweighs_the_rest_by_more_than_a_float_holds_is_all_that_counts(best):
    q, k, v = noise(200)
    q[..., 0], k[best, :, 0] = 4, 1000
    assert error(kernels.packed_attention(q, k, v, (0, 200), int8=True), q, k, v) < ERROR


def test_zeros_give_zeros_and_a_nan_stays_in_its_segment():
    q, k, v = (x.clone() for x in noise(30))
    for x in (q, k, v):
        x[:10], x[15] = 0, math.nan
    got = kernels.packed_attention(q, k, v, (0, 10, 20, 30), int8=True)
    assert not got[:10].any()
    assert error(got[20:], q[20:], k[20:], v[20:]) < ERROR


@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_a_nan_reaches_the_result(part):
    qkv = noise(30)
    qkv[part][15, 0, 3] = math.nan
    assert kernels.packed_attention(*qkv, (0, 30), int8=True)[15, 0, 3].isnan()
