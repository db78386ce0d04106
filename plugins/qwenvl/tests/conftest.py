from functools import cache

import pytest

from tilewise import testing

from .variants import CONFIGS, small

OPTIONS = [{}, {"max_pixels": 40_000}, {"size": {"shortest_edge": 30_000, "longest_edge": 30_000}}]


@pytest.fixture(scope="session")
def subject_of(tmp_path_factory):
    @cache
    def subject(generation):
        folder = testing.save_checkpoint(tmp_path_factory.mktemp("qwenvl"), *small(generation))
        return testing.Subject(folder, options=OPTIONS)

    return subject


@pytest.fixture(params=CONFIGS)
def subject(request, subject_of):
    return subject_of(request.param)
