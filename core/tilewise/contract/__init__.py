"""All that a plugin implements or receives."""

import lazy_loader

# The names are listed in __init__.pyi and load on first use, so that listing plugins does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
