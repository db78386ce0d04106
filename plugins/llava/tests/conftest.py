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
