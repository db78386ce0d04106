import logging
from contextlib import contextmanager

import pytest

from tilewise.runner import capture
from tilewise_kernels.llvm import compiler

from .stand_in import Recorder
from .targets import ON_GPU


@pytest.fixture(autouse=True)
def no_fallback(request, caplog):
    """The plain path would pass every test here, so falling back to it is a failure."""
    yield
    if "falls_back" not in request.node.name:
        ours = ("tilewise_kernels.dispatch", "tilewise.runner.graphs")
        assert not [r.message for r in caplog.get_records("call") if r.name in ours and r.levelno >= logging.WARNING]


@pytest.fixture
def replays(monkeypatch):
    """Gives engines the stand-in for graphs where there is no GPU, and lists each replay of either kind."""
    kind, replayed = capture.Recorder if ON_GPU else Recorder, []

    class Counting(kind):
        @contextmanager
        def capture(self):
            with super().capture() as replay:
                yield lambda: (replayed.append(replay), replay())

    monkeypatch.setattr(capture, "recorder", Counting)
    monkeypatch.setattr(compiler, "takes", lambda x: False)  # the stand-in sees no CPU kernel, and a GPU runs none
    return replayed
