import math
import tracemalloc
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import accumulate, pairwise
from unittest.mock import patch

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import profile

import tilewise_kernels as kernels
from tilewise_kernels import cpu
from tilewise_kernels.llvm import compiler, decode, flash
from tilewise_kernels.llvm import step as compiled
from tilewise_kernels.paged import batch

quick = settings(derandomize=True, deadline=None, database=None, max_examples=40)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
head_dims = st.sampled_from([2, 8, 64, 72, 80, 128])

# Thresholds that send small inputs down each path, and through each of its loops.
PLAIN = [(compiler, "takes", lambda x: False)]
FLASH = [(cpu, "has_amx", lambda: False), (cpu, "is_x86", lambda: True), (compiled, "_FEW_QUERIES", 0)]
PACKED_PATHS = {"plain": PLAIN, "flash": FLASH}
PAGED_PATHS = {
    "default": [],
    "decode": [(compiled, "_FEW_QUERIES", math.inf)],
    "flash": FLASH,
    "decode beside gathered": [(cpu, "is_x86", lambda: False)],
    "gathered": PLAIN,
    "gathered without widening": [*PLAIN, (cpu, "has_amx", lambda: True)],
    "short of memory": [*PLAIN, (batch, "_WORKSPACE", 2**14), (batch, "_PREPARED", 0)],
}


@contextmanager
def patched(changes):
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        yield


def dense(q, k, v, causal):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) / math.sqrt(q.shape[2])
    if causal:
        scores[:, torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1)] = -math.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def fused(tokens, heads=3, kv_heads=3, head_dim=64, dtype=torch.float32, seed=0):
    values = torch.randn(tokens, heads + 2 * kv_heads, head_dim, generator=torch.Generator().manual_seed(seed))
    return values.to(dtype).split((heads, kv_heads, kv_heads), 1)


def assert_attention(got, exact, dtype):
    assert got.dtype == dtype
    tolerance = max(2 * torch.finfo(dtype).eps, 3e-5)
    torch.testing.assert_close(got.double(), exact, rtol=tolerance, atol=tolerance, equal_nan=True)


def shift_scores(q, k, amounts):
    """Add an amount to all of a query's scores, which changes no softmax."""
    k[..., 0], q[..., 0] = math.sqrt(q.shape[2]), amounts[:, None]


class Step:
    """Sequences in scattered blocks of a cache whose other slots hold NaN, with their pasts already stored."""

    def __init__(self, spans, size=16, heads=3, kv_heads=1, head_dim=64, dtype=torch.float32):
        self.heads, self.starts, self.lengths = heads, [start for start, _ in spans], [length for _, length in spans]
        counts = [(start + length) // size + 1 for start, length in spans]
        order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
        self.tables = [table.tolist() for table in order.split(counts)]
        self.cache = kernels.KVCache(2, sum(counts), size, kv_heads, head_dim, dtype, "cpu")
        for stored in self.cache.keys + self.cache.values:
            stored.fill_(math.nan)
        self.qkv = [fused(sum(span), heads, kv_heads, head_dim, dtype, seed) for seed, span in enumerate(spans)]

    def call(self, starts, lengths):
        chunks = [[x[s : s + n] for x in qkv] for qkv, s, n in zip(self.qkv, starts, lengths, strict=True)]
        q, k, v = (torch.cat(part) for part in zip(*chunks, strict=True))
        q, k, v = torch.cat((q, k, v), 1).split([x.shape[1] for x in (q, k, v)], 1)
        plan = kernels.PagedBatch.build(self.cache, self.heads, starts, lengths, self.tables)
        return kernels.paged_attention(q, k, v, self.cache, 1, plan)

    def run(self):
        self.call([0] * len(self.starts), self.starts)
        return self.call(self.starts, self.lengths)

    def exact(self):
        return torch.cat([dense(q[s:], k, v, True) for (q, k, v), s in zip(self.qkv, self.starts, strict=True)])


@pytest.mark.parametrize("path", PACKED_PATHS)
@quick
@given(st.lists(st.sampled_from([0, 1, 2, 24, 25, 61]), min_size=1, max_size=5), st.integers(1, 3), head_dims, dtypes)
def test_packed_attention_is_dense_attention_in_each_segment(path, lengths, heads, head_dim, dtype):
    offsets = (0, *accumulate(lengths))
    q, k, v = fused(offsets[-1], heads, heads, head_dim, dtype)
    exact = torch.cat([dense(q[a:b], k[a:b], v[a:b], False) for a, b in pairwise(offsets)])
    with patched(PACKED_PATHS[path]):
        assert_attention(kernels.packed_attention(q, k, v, offsets), exact, dtype)


@pytest.mark.parametrize("path", PACKED_PATHS)
def test_a_segment_of_nan_leaves_its_neighbours_as_they_were(path):
    q, k, v = fused(90)
    with patched(PACKED_PATHS[path]):
        wanted = kernels.packed_attention(q, k, v, (0, 30, 60, 90))
        q[30:60] = k[30:60] = v[30:60] = wanted[30:60] = math.nan
        got = kernels.packed_attention(q, k, v, (0, 30, 60, 90))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("path", PACKED_PATHS)
def test_packed_attention_is_as_accurate_for_scores_far_from_zero(path, dtype):
    q, k, v = fused(241, dtype=dtype)
    shift_scores(q, k, torch.arange(-120, 121))
    with patched(PACKED_PATHS[path]):
        assert_attention(kernels.packed_attention(q, k, v, (0, 241)), dense(q, k, v, False), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("target", [(16, 32, False), (8, 16, False), (4, 32, False)], ids=["AVX-512", "AVX2", "Neon"])
def test_the_tilings_for_other_processors_are_right_on_several_threads(target, dtype):
    if target[0] == 16 and compiler.target().lanes != 16:
        pytest.skip("its exponential needs AVX-512")
    changes = [
        (compiler, "target", lambda: compiler.Target(*target)),
        (flash, "_flash", cache(flash._flash.__wrapped__)),
        (decode, "_decode", cache(decode._decode.__wrapped__)),
    ]
    step = Step([(700, 1), (0, 300), (70, 33)], 32, 14, 2, 72, dtype)
    with patched([*FLASH, *changes, (torch, "get_num_threads", lambda: 3)]):
        assert_attention(step.run(), step.exact(), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rotating_and_attending_at_once_equals_one_after_the_other(dtype):
    step = Step([(0, 21), (0, 1)], 16, 4, 2, 72, dtype)
    plan = kernels.PagedBatch.build(step.cache, 4, step.starts, step.lengths, step.tables)
    qk, v = torch.cat(fused(22, 4, 2, 72, dtype), 1).split((6, 2), 1)
    rotation = kernels.rotation(torch.rand(22, 36, generator=torch.manual_seed(0)) * 9, dtype, 1.1)
    exact = kernels.rotate(qk.double(), rotation).to(dtype)
    wanted = kernels.paged_attention(*exact.split((4, 2), 1), v, step.cache, 0, plan)
    assert_attention(kernels.rotate_and_attend(qk, v, rotation, step.cache, 1, plan), wanted.double(), dtype)


@pytest.mark.parametrize("path", PAGED_PATHS)
@quick
@given(
    spans=st.lists(st.tuples(st.integers(0, 70), st.sampled_from([0, 1, 1, 2, 5, 16, 17, 33])), min_size=1, max_size=5),
    size=st.sampled_from([1, 3, 16, 32]),
    sharing=st.integers(1, 3),
    kv_heads=st.integers(1, 3),
    head_dim=head_dims,
    dtype=dtypes,
)
def test_paged_attention_is_dense_causal_attention(path, spans, size, sharing, kv_heads, head_dim, dtype):
    step = Step(spans, size, sharing * kv_heads, kv_heads, head_dim, dtype)
    with patched(PAGED_PATHS[path]):
        got = step.run()
        assert torch.equal(step.call(step.starts, step.lengths), got)
    assert_attention(got, step.exact(), dtype)
    assert step.cache.keys[0].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_that_mixes_every_path_at_its_real_size_is_dense_causal_attention(dtype):
    step = Step([(700, 1), (0, 600), (3, 1), (500, 5), (0, 80), (400, 300), (31, 1)], 32, 6, 2, dtype=dtype)
    assert_attention(step.run(), step.exact(), dtype)


@pytest.mark.parametrize("path", PAGED_PATHS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("victim", range(4))
def test_a_poisoned_sequence_leaves_the_others_as_they_were(path, poison, victim):
    step = Step([(20, 1), (7, 1), (9, 18), (2, 21)])
    with patched(PAGED_PATHS[path]):
        wanted = list(step.run().split(step.lengths))
        for x in step.qkv[victim]:
            x.fill_(poison)
        got = list(step.run().split(step.lengths))
    del got[victim], wanted[victim]
    assert torch.equal(torch.cat(got), torch.cat(wanted))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("path", PAGED_PATHS)
def test_paged_attention_is_as_accurate_for_scores_far_from_zero(path, dtype):
    step = Step([(40, 81)], dtype=dtype)
    shift_scores(*step.qkv[0][:2], torch.arange(121) * 3 - 240)
    with patched(PAGED_PATHS[path]):
        assert_attention(step.run(), step.exact(), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("path", ["decode", "flash"])
@pytest.mark.parametrize("rise", [-64, -0.25, 0.125, 0.25, 2, 64, 2**40])
def test_attention_is_right_however_steeply_scores_rise_along_the_context(path, rise, dtype):
    step = Step([(150, 100)], dtype=dtype)
    q, k = (x.mul_(4).round_().div_(4) for x in step.qkv[0][:2])  # so that even large scores are exact in float32
    k[..., 0], q[..., 0] = torch.arange(250)[:, None], torch.tensor([8 * rise, 0, -rise])
    with patched(PAGED_PATHS[path]):
        assert_attention(step.run(), step.exact(), dtype)


@pytest.mark.parametrize("path", PAGED_PATHS)
def test_a_sequence_sees_shared_blocks_that_the_same_step_writes(path):
    step = Step([(32, 3), (0, 40)])
    step.tables[0][:2] = step.tables[1][:2]
    for follower, leader in zip(*step.qkv, strict=True):
        follower[:32] = leader[:32]
    with patched(PAGED_PATHS[path]):
        assert_attention(step.call(step.starts, step.lengths), step.exact(), torch.float32)


def test_a_table_that_is_too_short_is_refused():
    cache = kernels.KVCache(1, 4, 4, 1, 8, torch.float32, "cpu")
    with pytest.raises(ValueError, match="sequence 1: 9 tokens, but its 2 blocks hold 8"):
        kernels.PagedBatch.build(cache, 1, [0, 8], [1, 1], [[0], [1, 2]])
    with pytest.raises(ValueError, match="blocks 4 to 4, but there are 4"):
        kernels.PagedBatch.build(cache, 1, [0], [1], [[4]])


def test_on_another_device_no_value_is_read_back():
    cache = kernels.KVCache(1, 8, 16, 2, 64, torch.bfloat16, "meta")
    q, k, v = (x.to("meta") for x in fused(41, 4, 2, dtype=torch.bfloat16))
    plan = kernels.PagedBatch.build(cache, 4, [20, 0], [1, 40], [[0, 1], [2, 3, 4]])
    assert kernels.paged_attention(q, k, v, cache, 0, plan).shape == q.shape
    assert kernels.packed_attention(q, q, q, (0, 1, 41)).shape == q.shape


def memory_use(work):
    """The most bytes that torch held at once during `work`, and the bytes that it allocated in all."""
    with profile(profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(accumulate(changes)), sum(change for change in changes if change > 0)


def numpy_peak(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def planned(starts, lengths, heads=2, kv_heads=2, head_dim=64):
    """A step over a small cache, all of whose sequences use the same blocks."""
    cache = kernels.KVCache(1, 512, 16, kv_heads, head_dim, torch.float32, "cpu")
    cache.keys[0].zero_(), cache.values[0].zero_()
    q, k, v = fused(sum(lengths), heads, kv_heads, head_dim)

    def work():
        plan = kernels.PagedBatch.build(cache, heads, starts, lengths, [range(512)] * len(starts))
        kernels.paged_attention(q, k, v, cache, 0, plan)
        return plan

    return work


@pytest.mark.parametrize("length", [1, 5])
def test_many_short_sequences_are_one_group_and_are_not_padded_to_a_long_one(length):
    with patched(PLAIN):
        together = planned([8000] + [0] * 255, [length] * 256)
        assert len(together().groups) == 2
        apart = memory_use(planned([8000], [length]))[1] + memory_use(planned([0] * 255, [length] * 255))[1]
        assert memory_use(together)[1] < 1.5 * apart


@pytest.mark.parametrize(
    ("path", "starts", "lengths", "heads"),
    [
        ("default", [4000] * 256, [1] * 256, 2),
        ("gathered", [1000] * 64, [1] * 64, 2),
        ("gathered", [0], [2000], 1),
        ("gathered", [4000], [1], 8),
    ],
)
def test_the_workspace_is_bounded_whatever_the_batch(path, starts, lengths, heads):
    with patched([*PAGED_PATHS[path], (batch, "_WORKSPACE", 2**22), (batch, "_PREPARED", 2**21)]):
        work = planned(starts, lengths, heads, heads)
        assert memory_use(work)[0] + numpy_peak(work) < 2**23


@pytest.mark.parametrize("path", PACKED_PATHS)
def test_a_long_segment_never_holds_all_of_its_scores(path):
    q, k, v = fused(6000, 1, 1, 8)
    with patched(PACKED_PATHS[path]):
        assert memory_use(lambda: kernels.packed_attention(q, k, v, (0, 6000)))[0] < 6000**2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_block_bytes_is_what_the_cache_allocates(dtype):
    cache = kernels.KVCache(3, 7, 16, 2, 72, dtype, "cpu")
    allocated = sum(stored.untyped_storage().nbytes() for stored in cache.keys + cache.values)
    assert allocated == 7 * kernels.KVCache.block_bytes(3, 16, 2, 72, dtype)


def test_a_cache_larger_than_the_machine_takes_memory_only_where_it_is_written():
    blocks = 2 * psutil.virtual_memory().total // kernels.KVCache.block_bytes(30, 16, 3, 64, torch.bfloat16)
    q, k, v = fused(20, 9, 3, dtype=torch.bfloat16)
    before = psutil.Process().memory_info().rss
    cache = kernels.KVCache(30, blocks, 16, 3, 64, torch.bfloat16, "cpu")
    for start, stop in pairwise((0, 19, 20)):
        plan = kernels.PagedBatch.build(cache, 9, [start], [stop - start], [[0, blocks - 1]])
        for layer in range(30):
            got = kernels.paged_attention(q[start:stop], k[start:stop], v[start:stop], cache, layer, plan)
    assert_attention(got, dense(q[19:], k, v, True), torch.bfloat16)
    # Enough for a huge page at each end of every tensor.
    assert psutil.Process().memory_info().rss - before < 2**29
