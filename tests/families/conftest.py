"""A small checkpoint of each family, as its plugin's own tests build it."""

from functools import cache

import pytest
from internvl.tests import authors_layout
from llava.tests import variants as llava
from minicpmv.tests import conftest as minicpmv
from pixtral.tests import mistral_layout
from qwenvl.tests import variants as qwenvl

from tilewise import testing

WRITERS = {
    "internvl": lambda folder: authors_layout.write(folder, authors_layout.VARIANTS["internlm2"]),
    "llava": lambda folder: llava.NEXT.write(folder, rename=llava.as_published),
    "minicpmv": lambda folder: testing.save_checkpoint(
        folder, *minicpmv.describe("2.6"), edit=minicpmv.recorded_weights
    ),
    "pixtral": lambda folder: mistral_layout.write(folder, "pixtral"),
    "qwenvl": lambda folder: testing.save_checkpoint(folder, *qwenvl.small("3")),
}


@pytest.fixture(params=WRITERS)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    return cache(lambda family: WRITERS[family](tmp_path_factory.mktemp(family)))
