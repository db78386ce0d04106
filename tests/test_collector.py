import gc
import weakref

import pytest

from tilewise.collector import importing


class Node:
    def __init__(self):
        self.cycle = self


@pytest.mark.skipif(gc.get_freeze_count() > 0, reason="this Python freezes objects of its own")
def test_what_an_import_made_is_old_at_once_and_can_still_be_collected():
    with importing():
        nodes = [Node() for _ in range(20_000)]
    assert gc.isenabled()
    first = weakref.ref(nodes[0])
    del nodes
    gc.collect(1)
    assert first()
    gc.collect()
    assert not first()


def test_a_program_keeps_its_frozen_objects_and_its_disabled_collector():
    gc.freeze()
    gc.disable()
    try:
        with importing():
            nodes = [Node() for _ in range(20_000)]
        assert gc.get_freeze_count() > 0
        assert any(each is nodes for each in gc.get_objects())  # which lists nothing that is frozen
        assert not gc.isenabled()
    finally:
        gc.unfreeze()
        gc.enable()
