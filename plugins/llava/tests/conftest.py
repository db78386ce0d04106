from pathlib import Path

import pytest

from tilewise import testing

from .variants import as_published


@pytest.fixture(scope="session")
def subject_of(tmp_path_factory):
    """Gives a variant's checkpoint, engine and reference, which are built once."""
    subjects = {}

    def subject(variant):
        if repr(variant) not in subjects:
            folder = variant.write(tmp_path_factory.mktemp("llava"), rename=as_published)
            subjects[repr(variant)] = testing.Subject(folder, patches=4000)
        return subjects[repr(variant)]

    return subject


@pytest.fixture
def published():
    folder = Path(__file__).parents[4] / "shared" / "checkpoints"
    if not folder.is_dir():
        pytest.skip("needs the published checkpoints' metadata")
    return lambda name: folder / f"llava-hf--{name}"
