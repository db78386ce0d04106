import functools

import pytest

import tiny
from tilewise import LLM


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def start(tiny_folder):
    """Starts an `LLM` on the tiny model with the given options."""
    return functools.partial(LLM, model=tiny_folder, dtype="float32", block_size=16)


@pytest.fixture(scope="session")
def plain(start):
    """One request at a time, with no cache, tape or guessing: what every other way of running must equal."""
    no_caches = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
    return start(max_num_seqs=1, num_speculative_tokens=0, enforce_eager=True, **no_caches)


@pytest.fixture
def fresh(start):
    return start()
