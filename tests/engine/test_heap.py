import platform
from types import SimpleNamespace

import psutil
import pytest
import torch

from tilewise.runner import memory
from tiny import prompt, run

MIB = 2**20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
def test_the_holes_between_what_is_kept_go_back_to_the_system():
    heap, process = memory.Heap(), psutil.Process()
    heap.after_work()
    heap.after_work()
    before = process.memory_info().rss
    kept = [torch.ones(MIB, dtype=torch.uint8) for _ in range(300)][::10]
    heap.after_work()
    assert process.memory_info().rss - before < (len(kept) + 40) * MIB


def test_work_that_needs_much_memory_is_not_trimmed_again_and_again():
    heap, trims = memory.Heap(), []
    for held in (900, 900, 910, 920, 940, 900, 905):
        heap._process = SimpleNamespace(memory_info=lambda held=held: SimpleNamespace(rss=held * MIB))
        heap._trim = lambda _, held=held: trims.append(held)
        heap.after_work()
    assert trims == [900, 940]


def test_the_heap_is_looked_at_whenever_tiles_are_encoded(start, monkeypatch):
    llm, looks = start(max_num_batched_patches=1), []
    monkeypatch.setattr(memory.Heap, "after_work", lambda heap: looks.append(heap))
    run(llm, [prompt((90, 90))])
    assert len(looks) == llm.stats().tiles_encoded == 10
