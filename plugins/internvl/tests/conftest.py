from functools import cache

import pytest

from tilewise import LLM

from .authors_layout import VARIANTS, write


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Gives a variant's checkpoint."""
    return cache(lambda variant: write(tmp_path_factory.mktemp(variant), VARIANTS[variant]))


@pytest.fixture(scope="session")
def llm(folder):
    """Gives a variant's engine, with the caches off."""
    options = {"dtype": "float32", "enable_prefix_caching": False, "mm_processor_cache_gb": 0, "max_num_seqs": 8}
    return cache(lambda variant: LLM(folder(variant), **options))
