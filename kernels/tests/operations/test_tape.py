import gc
import weakref
from functools import partial
from unittest.mock import Mock

import pytest
import torch

import tilewise_kernels as kernels
from tilewise_kernels import quantized
from tilewise_kernels.llvm import compiler, flash, rows

WEIGHT = torch.linspace(-2, 2, 64)


def chain(x, links=3):
    for _ in range(links):
        x = kernels.rms_norm(x, WEIGHT, 1e-5)
    return kernels.gated_activation(x, "silu")


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_replay_equals_the_work_on_other_inputs_with_fewer_rows(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    recorded = torch.zeros(40, 64)
    tape = kernels.Tape(lambda: chain(recorded), [recorded])
    for count in (40, 1, 17):
        x = torch.randn(count, 64, generator=torch.manual_seed(count))
        assert torch.equal(tape.replay(count, [x]), chain(x))


def test_a_tape_keeps_its_kernels_when_their_cache_lets_them_go():
    x = torch.ones(4, 64)
    tape, compiled = kernels.Tape(lambda: chain(x), [x]), weakref.ref(rows._gated_silu(x.dtype, 32))
    rows._gated_silu.cache_clear()
    gc.collect()
    assert compiled()
    assert torch.equal(tape.replay(4, [x]), chain(x))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_kernel_that_gets_no_memory_raises_alone_and_on_a_tape(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)

    @compiler.kernel
    def greedy(code):
        out, lengths = code.tensor(torch.float32), code.tensor(torch.int64)
        for row in code.shared_range(code.rows):
            with code.heap((lengths + row).load()) as memory:
                memory.store(code.constant(7))
                (out + row).store(memory.load())

    def work(lengths):
        out = WEIGHT.new_empty((2,))
        greedy()(threads, 2, out.data_ptr(), lengths.data_ptr())
        return out

    modest, huge = torch.tensor([0, 5]), torch.tensor([5, 2**58])
    tape = kernels.Tape(lambda: work(modest), [modest])
    for run in (work, lambda lengths: tape.replay(2, [lengths])):
        with pytest.raises(MemoryError, match="workspace"):
            run(huge)
        assert run(modest).tolist() == [7, 7]


def test_a_long_tape_uses_its_memory_again_and_again():
    x = torch.zeros(4, 64)
    tape = kernels.Tape(lambda: chain(x, 100), [x])
    assert len(tape._workspace._owned) == 3


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (lambda x, _: chain(x) + 1, "it calls add"),
        (lambda x, _: chain(x).zero_(), "it calls zero_"),
        (lambda _, turned: chain(turned), "its contiguous makes a copy"),
        (lambda x, _: chain(x).view(8, 16), "other rows"),
        (lambda x, _: chain(x.split_with_sizes((1, 3))[1]), "a part of an input"),
    ],
)
def test_work_that_a_replay_would_get_wrong_is_refused(work, reason):
    x, turned = torch.ones(4, 64), torch.ones(64, 4).T
    with pytest.raises(kernels.NotRecordable, match=reason):
        kernels.Tape(lambda: work(x, turned), [x])
    assert chain(x).isfinite().all()


def test_a_4_bit_product_is_recorded_before_it_has_ever_run():
    codes, x = torch.arange(13 * 64).view(13, 64).remainder(15).byte(), WEIGHT[None].bfloat16()
    matrix = quantized.QuantizedMatrix(quantized.INT4, codes, torch.ones(13, 1), codes[:, :1], torch.zeros(64).long())
    product = quantized.prepare(matrix, None, x.dtype, x.device)
    assert torch.equal(kernels.Tape(lambda: product(x), [x]).replay(1, [x]), product(x))


def test_a_tape_keeps_the_plan_that_attention_made_while_it_was_recorded():
    def attend(x, offsets=(0, 7, 40)):
        return kernels.packed_attention(x, x, x, offsets)

    x = torch.randn(40, 2, 8, generator=torch.manual_seed(0))
    if not flash.pays(x.dtype, 8):
        pytest.skip("this processor's attention is not a compiled one")
    tape = kernels.Tape(lambda: attend(x), [x])
    attend(x, (0, 30, 40))  # its plan would take the other's memory
    assert torch.equal(tape.replay(40, [x]), attend(x))


def test_work_is_recorded_when_it_comes_again_and_a_refusal_is_remembered():
    x, tapes = torch.ones(4, 64), kernels.Tapes(2)
    good, bad = (Mock(side_effect=partial(kernels.Tape, work, [x])) for work in (lambda: chain(x), lambda: x + 1))
    assert [tapes.get("good", good) is not None for _ in range(3)] == [False, True, True]
    assert [tapes.get("bad", bad) for _ in range(3)] == [None] * 3
    assert (good.call_count, bad.call_count) == (1, 1)


def test_keys_that_take_turns_are_not_recorded_again_and_again_but_a_frequent_one_gets_a_place():
    x, tapes = torch.ones(4, 64), kernels.Tapes(2)
    record = Mock(side_effect=partial(kernels.Tape, lambda: chain(x), [x]))
    for key in "abc" * 10:
        tapes.get(key, record)
    assert record.call_count == 2
    assert [tapes.get("c", record) for _ in range(11)][-1]
    assert sum(tapes.get(key, record) is not None for key in "abc") == 2
