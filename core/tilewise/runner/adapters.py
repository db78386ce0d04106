"""Several adapters on one model, each applied to its own rows of a batch."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

import tilewise_kernels as kernels
from tilewise.runner.adapter_weights import Update


class Adapters:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.updates: dict[bytes, Mapping[str, Sequence[Update]]] = {}  # adapter key -> module name -> updates
        self.rows: Mapping[bytes, Tensor | slice] = {}  # of the batch that is about to run; a slice is all of them

    def add(self, key: bytes, updates: Mapping[str, Sequence[Update]]) -> None:
        """A module is wrapped only once an adapter touches it, so the others cost nothing."""
        for name in updates:
            if not isinstance(module := self._model.get_submodule(name), _Adapted):
                self._model.set_submodule(name, _Adapted(module, name, self))
        self.updates[key] = updates


class _Adapted(nn.Module):
    def __init__(self, base: nn.Module, name: str, adapters: Adapters) -> None:
        super().__init__()
        self.base, self._name, self._adapters = base, name, adapters

    def forward(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        adapters = self._adapters
        active = [(u, rows) for key, rows in adapters.rows.items() for u in adapters.updates[key].get(self._name, ())]
        if not active and (activation or residual is not None):  # the same fused rounding as with no adapter loaded
            return self.base(x, activation, residual)
        y = self.base(x)
        for update, rows in active:
            if isinstance(rows, slice):
                y = update(x, y)
            else:
                y[rows] = update(x[rows], y[rows])
        return kernels.finish(y, activation, residual)
