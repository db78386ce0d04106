"""An inference engine for vision-language models."""

import lazy_loader

from tilewise.collector import importing

# The names are listed in __init__.pyi and load on first use, so that listing plugins does not import torch.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = importing()(_load)
