"""Each kernel, through its public function, against the definition of its operation in float64."""

import math
from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers.activations import ACT2FN

import tilewise_kernels as kernels
from tilewise_kernels import activations, dispatch
from tilewise_kernels.quantized import FLOAT8, INT4, INT8, Coding, QuantizedMatrix, portable

from .targets import DEVICE, DTYPES, ON_GPU, cpu_path, needs_gpu, needs_triton_path

pytestmark = needs_triton_path
quick = settings(max_examples=6, deadline=None, derandomize=True, database=None)
ERROR = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
EDGES = [0, 1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129]
HALF = DTYPES[-1]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_close(got, expected):
    """Row by row, so that one wrong row among many shows."""
    assert got.shape == expected.shape
    error = (got.double() - expected).norm(dim=-1)
    assert (error <= ERROR[got.dtype] * expected.norm(dim=-1) + 1e-7).all(), error.max()


def attention(q, k, v, causal):
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        scores += torch.full_like(scores, -math.inf).triu(k.shape[1] - q.shape[1] + 1)
    return (scores.softmax(-1) @ v).transpose(0, 1)


def rotated(x, rotation):
    x = x.double()
    return x * rotation.cos + x.roll(x.shape[-1] // 2, -1) * rotation.sin


def poisoned_cache(blocks, size, kv_heads, head_dim, dtype):
    cache = kernels.KVCache(1, blocks, size, kv_heads, head_dim, dtype, DEVICE)
    cache.keys[0].fill_(math.nan)
    cache.values[0].fill_(math.nan)
    return cache


def check_step(cache, heads, sequences, tables):
    """`sequences` are pairs of cached and new tokens."""
    starts, lengths = zip(*sequences, strict=True)
    kv_heads, head_dim, rows = cache.kv_heads, cache.head_dim, sum(lengths)
    qk, v = noise(rows, heads + 2 * kv_heads, head_dim, dtype=cache.dtype).split([heads + kv_heads, kv_heads], 1)
    rotation = kernels.rotation(noise(rows, head_dim // 2), cache.dtype)
    q, k = rotated(qk, rotation).split([heads, kv_heads], 1)
    expected = []
    for start, (first, end), table in zip(starts, pairwise([0, *accumulate(lengths)]), tables, strict=True):
        past, places = noise(2, start, kv_heads, head_dim, dtype=cache.dtype), torch.arange(start)
        slots = torch.tensor(table, dtype=torch.int64)[places // cache.block_size], places % cache.block_size
        cache.keys[0][slots], cache.values[0][slots] = past
        keys, values = torch.cat([past[0], k[first:end]]), torch.cat([past[1], v[first:end]])
        expected.append(attention(q[first:end], keys, values, causal=True))
    batch = kernels.PagedBatch.build(cache, heads, starts, lengths, tables)
    assert batch.step
    assert_close(kernels.rotate_and_attend(qk, v, rotation, cache, 0, batch), torch.cat(expected))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "size", "dtype"),
    [(7, 1, 128, 32, HALF), (3, 3, 80, 16, torch.float16), (2, 1, 24, 5, torch.float32)],
)
@quick
@given(st.lists(st.tuples(st.sampled_from(EDGES), st.just(1) | st.sampled_from(EDGES[:9])), min_size=1, max_size=3))
@example([(0, 1), (5, 0), (63, 2), (64, 1), (0, 129)])
def test_paged_attention_reads_each_context_and_nothing_else(heads, kv_heads, head_dim, size, dtype, sequences):
    counts = [-(-sum(sequence) // size) for sequence in sequences]
    cache = poisoned_cache(sum(counts) + 2, size, kv_heads, head_dim, dtype)
    tables = [table.tolist() for table in torch.randperm(cache.blocks)[2:].split(counts)]
    check_step(cache, heads, sequences, tables)


def test_a_long_context_is_split_beside_short_ones():
    check_step(poisoned_cache(72, 32, 1, 128, HALF), 7, [(3, 1), (2200, 1), (0, 1)], [[70], list(range(69)), [71]])


def test_a_cache_of_more_than_two_billion_values_is_addressed_to_its_end():
    blocks = 2**31 // (32 * 128) + 4  # only the pages that are written take a CPU's memory
    try:
        cache = kernels.KVCache(1, blocks, 32, 1, 128, HALF, DEVICE)
    except RuntimeError as error:
        pytest.skip(f"needs 8 GiB of address space: {error}")
    check_step(cache, 7, [(33, 1), (30, 5)], [[blocks - 1, blocks - 3], [blocks - 2, 0]])


@pytest.mark.parametrize(
    ("heads", "head_dim", "dtype"), [(3, 72, HALF), (1, 64, torch.float16), (2, 20, torch.float32)]
)
@quick
@given(st.lists(st.sampled_from(EDGES), min_size=1, max_size=3))
@example([1, 0, 129, 64])
def test_packed_attention_stays_within_each_segment(heads, head_dim, dtype, lengths):
    offsets = (0, *accumulate(lengths))
    q, k, v = noise(offsets[-1], 3, heads, head_dim, dtype=dtype).unbind(1)
    expected = [attention(q[a:b], k[a:b], v[a:b], causal=False) for a, b in pairwise(offsets)]
    assert_close(kernels.packed_attention(q, k, v, offsets), torch.cat(expected))


@needs_gpu
@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 32), (32, 8), (28, 4)])
def test_a_full_step_of_a_real_decoder_is_right(heads, kv_heads):
    sequences = [(700, 1500), (0, 600), *[(30 * index, 1) for index in range(64)]]
    counts = [-(-sum(sequence) // 32) for sequence in sequences]
    tables = [table.tolist() for table in torch.randperm(sum(counts)).split(counts)]
    check_step(poisoned_cache(sum(counts), 32, kv_heads, 128, HALF), heads, sequences, tables)


@quick
@given(st.sampled_from(EDGES), st.sampled_from([7, 128, 3584]), st.sampled_from(DTYPES))
@example(3, 3584, HALF)
def test_the_norm_takes_the_rounded_sum(rows, width, dtype):
    x, residual = noise(rows, 2, width, dtype=dtype).unbind(1)
    weight = noise(width, dtype=dtype)
    added, normed = kernels.add_rms_norm(x, residual, weight, 1e-2)
    assert added.equal(x + residual)
    assert_close(normed, F.rms_norm(added.double(), [width], weight.double(), 1e-2))
    assert_close(
        kernels.rms_norm(x[:, None], weight, 1e-2)[:, 0], F.rms_norm(x.double(), [width], weight.double(), 1e-2)
    )


@pytest.mark.parametrize(
    ("coding", "inputs", "group"),
    [
        (INT4, 640, 128),
        (INT4, 96, 48),
        (INT8, 608, 608),
        (FLOAT8, 256, 128),
        (Coding(4, tuple(torch.linspace(-1, 1, 16).pow(3).tolist())), 128, 64),
    ],
)
def test_a_quantized_product_is_the_dequantized_matrixs(coding, inputs, group):
    codes, zeros = torch.randint(2**coding.bits, (2, 41, inputs), dtype=torch.uint8)
    codes[codes & 127 == 127] = 0  # a float8's NaN
    scales, groups = torch.randn(41, inputs // group).half() / 64, torch.randperm(inputs) // group
    matrix = QuantizedMatrix(coding, codes, scales, zeros[:, : inputs // group] * coding.integer, groups)
    product = portable.Plain(matrix, None, DEVICE)
    assert product._even_group == group
    for x in (noise(rows, inputs, dtype=HALF) for rows in (1, 40, 130)):
        assert_close(product(x), x.double() @ matrix.dequantize().to(DEVICE).double().T)


@pytest.mark.parametrize("name", kernels.ACTIVATIONS)
@quick
@given(st.sampled_from(EDGES))
def test_an_activation_is_transformers_own(name, rows):
    x = 3 * noise(rows, 2 * 35)
    expected = ACT2FN[name](x.double())
    assert_close(activations.activate(x, name), expected)
    assert_close(kernels.gated_activation(x, name), expected[:, :35] * x[:, 35:])


@quick
@given(st.sampled_from(EDGES[:6]), st.sampled_from([(1, 2), (25, 72), (17, 128)]), st.sampled_from(DTYPES))
@example(2, (25, 72), HALF)
def test_a_rotation_turns_each_head(rows, shape, dtype):
    x, rotation = noise(rows, 2, *shape, dtype=dtype)[:, 1], kernels.rotation(noise(rows, shape[1] // 2), dtype)
    assert_close(kernels.rotate(x, rotation), rotated(x, rotation))


@quick
@given(st.integers(16, 70), st.integers(16, 70), st.sampled_from([14, 16]))
def test_patches_are_a_convolutions_windows(height, width, side):
    tile = torch.randint(256, (3, height, width), dtype=torch.uint8).to(DEVICE)
    scale, shift = noise(3) / 255, noise(3)
    expected = F.unfold(tile.double() * scale[:, None, None] + shift[:, None, None], side, stride=side).T
    assert_close(kernels.patchify(tile.permute(1, 2, 0), side, scale, shift, torch.float32), expected)


@quick
@given(st.sampled_from([1, 301]), st.sampled_from([0, 0.02, 1]), st.integers(1, 40), st.sampled_from([1e-6, 0.5, 0.9]))
@example(151_666 if ON_GPU else 8200, 0, 50, 0.9)
def test_the_cutoff_keeps_the_tokens_that_a_sort_keeps(vocabulary, floor, top_k, top_p):
    logits = 3 * torch.randn(3, vocabulary)
    logits[0] = logits[0].round()  # ties
    logits[1, 1::3] = -math.inf
    weights, top_k = (logits - logits.amax(1, keepdim=True)).exp(), min(top_k, vocabulary)
    columns = [[float(floor)] * 3, [top_k, vocabulary, top_k], [top_p, top_p, 1.0]]
    arguments = [weights, *(torch.tensor(column)[:, None] for column in columns)]
    with cpu_path():
        expected = weights.where(weights >= kernels.cutoff(*arguments), 0)
    assert weights.where(weights >= kernels.cutoff(*(x.to(DEVICE) for x in arguments)).cpu(), 0).equal(expected)


@pytest.mark.parametrize("broken", [lambda x, *_: x * 1.1, lambda x, *_: x * math.nan, lambda *_: 1 / 0])
def test_a_broken_kernel_falls_back_with_one_warning_that_names_it(broken, monkeypatch, caplog):
    from tilewise_kernels.gpu.trials import TRIALS

    monkeypatch.setattr(dispatch, "_verdicts", {})
    monkeypatch.setitem(TRIALS, "rms_norm", (broken, TRIALS["rms_norm"][1]))
    x, weight = noise(5, 24), noise(24)
    for _ in range(2):
        assert_close(kernels.rms_norm(x, weight, 1e-5), F.rms_norm(x.double(), [24], weight.double(), 1e-5))
    assert ["rms_norm[24]" in message for message in caplog.messages] == [True]
