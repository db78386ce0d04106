"""Private copies of transformers' modules, as their source defines them."""

import builtins
import importlib.util
import sys
from functools import cache
from importlib.abc import SourceLoader
from types import ModuleType
from typing import Any


@cache
def pristine(name: str) -> ModuleType:
    """No other code can have patched the copy, and making it changes nothing for other code.

    Where it imports from a sibling image processor, which needs torchvision, it gets the twin for Pillow.
    """

    def import_for_pillow(module: str, scope: Any, local: Any, names: Any, level: int) -> ModuleType:
        if level == 1 and not module.startswith("image_processing_pil_"):
            module = module.replace("image_processing_", "image_processing_pil_")
        return builtins.__import__(module, scope, local, names, level)

    spec = importlib.util.find_spec(name)
    assert spec is not None
    assert isinstance(spec.loader, SourceLoader)
    copy = importlib.util.module_from_spec(spec)
    copy.__name__ = f"{__name__}.{name}"
    sys.modules[copy.__name__] = copy  # transformers looks up the file of each class that it documents
    vars(copy)["__builtins__"] = vars(builtins) | {"__import__": import_for_pillow}
    exec(spec.loader.get_code(name) or "", vars(copy))
    return copy
