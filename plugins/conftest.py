from collections.abc import Callable
from pathlib import Path

import pytest


@pytest.fixture
def published() -> Callable[[str], Path]:
    """Gives the folder of a published checkpoint's metadata. These lie beside the repository, if anywhere."""
    folder = Path(__file__).parents[2] / "shared" / "checkpoints"
    if not folder.is_dir():
        pytest.skip("needs the published checkpoints' metadata")
    return lambda name: folder / name.replace("/", "--")
