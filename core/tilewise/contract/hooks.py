"""The one hook through which a plugin is found."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from tilewise.contract.checkpoint import Checkpoint
    from tilewise.contract.spec import ModelSpec

PROJECT = "tilewise"

CONTRACT_VERSION = 1
"""It rises with a change that would break plugins. A plugin states its own as `TILEWISE_CONTRACT`, beside its hook."""

hookimpl = pluggy.HookimplMarker(PROJECT)
hookspec = pluggy.HookspecMarker(PROJECT)


@hookspec
def tilewise_model(checkpoint: Checkpoint) -> ModelSpec | None:
    """Claim a checkpoint by its config, or return None.

    Families share architecture names, so look at more than the name. Import torch only after deciding to claim.
    """
