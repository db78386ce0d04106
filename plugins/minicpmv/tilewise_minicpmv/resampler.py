"""One cross-attention from learned queries gives every tile the same number of rows, whatever its shape."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewise.contract import Grid, Jagged
from tilewise.layers import Linear, position_frequencies, upload

_HEAD_DIM = 128
_EPS = 1e-6


class Resampler(nn.Module):
    def __init__(self, inputs: int, width: int, queries: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.empty(queries, width))
        self.kv_proj = nn.Identity() if inputs == width else Linear(inputs, width, bias=False)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(width, _EPS) for _ in range(3))
        self.q_proj, self.k_proj, self.v_proj, self.out_proj, self.proj = (
            Linear(width, width, bias=bias) for bias in (True, True, True, True, False)
        )
        self.heads = width // _HEAD_DIM

    def forward(self, patches: Jagged, grids: tuple[Grid, ...]) -> Jagged:
        x = patches.with_values(self.ln_kv(self.kv_proj(patches.values)))
        placed = torch.cat([_with_positions(tile, grid) for tile, grid in zip(x, grids, strict=True)])
        queries = self.q_proj(self.ln_q(self.query))
        keys, values = x.with_values(self.k_proj(placed)), x.with_values(self.v_proj(x.values))
        rows = Jagged.of([self._attend(queries, *tile) for tile in zip(keys, values, strict=True)])
        return rows.with_values(self.proj(self.ln_post(self.out_proj(rows.values))))

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:  # [queries, width]
        q, k, v = (x.unflatten(1, (self.heads, -1)).transpose(0, 1)[None] for x in (queries, keys, values))
        return F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)


def _with_positions(tile: Tensor, grid: Grid) -> Tensor:  # [patches, width]
    """Adds sines and cosines of a patch's column to the first half of its channels, and of its row to the second."""
    angles = torch.arange(max(grid))[:, None] * position_frequencies(10_000, tile.shape[1] // 4)
    waves = upload(torch.cat([angles.sin(), angles.cos()], dim=1).to(tile.dtype), tile.device)
    first, second = tile.unflatten(0, grid).chunk(2, dim=2)
    return torch.cat([first + waves[: grid.columns], second + waves[: grid.rows, None]], dim=2).flatten(0, 1)
