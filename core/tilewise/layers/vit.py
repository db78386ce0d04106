"""The one vision transformer. Tiles of any shapes are packed end to end, and attention stays within each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

import tilewise_kernels as kernels
from tilewise.contract.geometry import Grid
from tilewise.contract.jagged import Jagged, Tiles
from tilewise.layers.basic import MLP, FusedLinear, GatedMLP, LayerNorm, Linear, RMSNorm
from tilewise.layers.positions import stretch_table

_MOST_TAPED = 2048  # rows; beyond that, Python's part is small and a tape's memory is not

type Run = Callable[[int], Iterator[list[Jagged]]]  # a tower's, in so many parts; the last yields all the states


@dataclass(frozen=True)
class ViTConfig:
    """The defaults are SigLIP's."""

    width: int
    mlp_width: int
    layers: int
    heads: int
    patch_size: int
    activation: str
    eps: float
    positions: int  # rows of the learned position table, not counting a class token's; 0 for no table
    class_token: bool = False
    patch_bias: bool = True
    norm: Literal["layer", "rms"] = "layer"
    pre_norm: bool = False
    post_norm: bool = True
    bias: bool = True  # of the attention's output and the MLP
    qkv_bias: bool = True
    qk_norm: bool = False  # across all heads
    layer_scale: bool = False
    gated_mlp: bool = False
    stretch_positions: bool = False  # the square table is stretched over each tile bilinearly, corner to corner
    window: int = 0  # attention stays within squares of this many patches a side, counted from a tile's top left
    global_layers: tuple[int, ...] = ()  # the indices of the layers that see the whole tile all the same

    def __post_init__(self) -> None:
        if self.class_token and (self.window or self.stretch_positions):
            raise ValueError("a class token has no place on the grid that window and stretch_positions need")

    @staticmethod
    def from_hf(config: Any) -> "ViTConfig":
        """From a vision config with CLIP's field names. Set the rest with `dataclasses.replace`."""
        return ViTConfig(
            width=config.hidden_size,
            mlp_width=config.intermediate_size,
            layers=config.num_hidden_layers,
            heads=config.num_attention_heads,
            patch_size=config.patch_size,
            activation=config.hidden_act,
            eps=config.layer_norm_eps,
            positions=(config.image_size // config.patch_size) ** 2,
        )

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    def make_norm(self) -> nn.Module:
        return RMSNorm(self.width, self.eps) if self.norm == "rms" else LayerNorm(self.width, self.eps)


class ViT(nn.Module):
    """Its parameters have the names of transformers' SigLIP and CLIP."""

    tapes: kernels.Tapes | None = None  # lent by the runner while no adapter changes the layers
    driver: Callable[[Run], list[Jagged]] | None = None  # lent by the runner, to spread the layers over steps

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = _Embeddings(config)
        self.pre_layernorm = config.make_norm() if config.pre_norm else nn.Identity()
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config.layers))
        self.post_layernorm = config.make_norm() if config.post_norm else nn.Identity()
        for module in self.layers.modules():
            if isinstance(module, Linear):
                module.many_rows = True

    def forward(
        self,
        tiles: Tiles,
        positions: Tensor | None = None,  # [patches] rows of the position table; by default each tile takes it whole
        angles: Tensor | None = None,  # float32 [patches, head_dim / 2], for rotary positions
    ) -> Jagged:
        """`positions` and `angles` are host tensors."""
        [states] = self.states_after([len(self.layers)], tiles, positions, angles)
        return states.with_values(self.post_layernorm(states.values))

    def states_after(
        self, depths: Sequence[int], tiles: Tiles, positions: Tensor | None = None, angles: Tensor | None = None
    ) -> list[Jagged]:
        """The states after each of these numbers of layers, without the last norm. A class token leads its tile."""
        run = partial(self._in_parts, depths, tiles, positions, angles)
        return self.driver(run) if self.driver else next(run(1))

    def _in_parts(
        self, depths: Sequence[int], tiles: Tiles, positions: Tensor | None, angles: Tensor | None, parts: int
    ) -> Iterator[list[Jagged]]:
        embedded = self.embeddings(tiles, positions)
        x = self.pre_layernorm(embedded.values)
        kept = {0: embedded.with_values(x)} if 0 in depths else {}
        segments, restore = embedded, None
        if self.config.window:  # patches are put in the windows' order once, which the global layers do not mind
            windows = _windows(tiles.grids, self.config.window)
            x, restore = x[kernels.upload(windows.values, x.device)], kernels.upload(windows.values.argsort(), x.device)
            segments, angles = windows, None if angles is None else angles[windows.values]
        rotation = None if angles is None else kernels.rotation(kernels.upload(angles, x.device), x.dtype)
        offsets = [(embedded if at in self.config.global_layers else segments).offsets for at in range(max(depths))]
        for start, end in pairwise(max(depths) * part // parts for part in range(parts + 1)):
            for first, depth in pairwise(sorted({start, end, *(at for at in depths if start < at < end)})):
                x = self._through(first, tuple(offsets[first:depth]), x, rotation)
                if depth in depths:
                    kept[depth] = embedded.with_values(x if restore is None else x[restore])
            yield [kept[depth] for depth in depths if depth in kept]

    def _through(
        self, first: int, offsets: tuple[tuple[int, ...], ...], x: Tensor, rotation: kernels.Rotation | None
    ) -> Tensor:
        """The layers from `first` on, each with its segments."""

        def work(x: Tensor) -> Tensor:
            for index, own in enumerate(offsets, first):
                x = self.layers[index](x, own, rotation)
            return x

        tapes = self.tapes if rotation is None and len(x) <= _MOST_TAPED and x.is_contiguous() else None
        tape = tapes and tapes.get((first, offsets), lambda: kernels.Tape(partial(work, x), [x]))
        return tape.replay(len(x), [x]).clone() if tape else work(x)


def bucketed_positions(grid: Grid, side: int) -> Tensor:  # [patches]
    """NaViT's rows in a `side` by `side` position table. Models were trained with its float32 rounding."""
    boundaries = torch.arange(1 / side, 1.0, 1 / side, dtype=torch.float32)
    fractions = (torch.arange(n) * (1 / torch.tensor(n).float()) for n in grid)
    rows, columns = (torch.bucketize(each, boundaries, right=True) for each in fractions)
    return (rows[:, None] * side + columns).flatten()


def rotary_angles(grids: Sequence[Grid], by_row: Tensor, by_column: Tensor) -> Tensor:  # [patches, frequencies]
    """The first frequencies turn with a patch's row, and the others with its column."""
    places = torch.cat([torch.cartesian_prod(*map(torch.arange, grid)) for grid in grids])
    return torch.cat([places[:, :1] * by_row, places[:, 1:] * by_column], dim=1)


def _windows(grids: Sequence[Grid], side: int) -> Jagged:
    """The indices of each window's patches. A tile's windows of one size are neighbours, to be attended to at once."""
    windows: list[Tensor] = []
    start = 0
    for grid in grids:
        bands = torch.arange(start, start + grid.area).view(grid).split(side)
        windows += sorted((window.flatten() for band in bands for window in band.split(side, dim=1)), key=Tensor.numel)
        start += grid.area
    return Jagged.of(windows)


class _Embeddings(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        patch = (3, config.patch_size, config.patch_size)
        self.patch_embedding = Linear(patch, config.width, bias=config.patch_bias)
        self.class_embedding = nn.Parameter(torch.empty(config.width)) if config.class_token else None
        table = torch.empty(config.positions + config.class_token, config.width)
        self.position_embedding = nn.Embedding.from_pretrained(table) if config.positions else None
        self.stretch = config.stretch_positions

    def forward(self, tiles: Tiles, positions: Tensor | None) -> Jagged:
        states = tiles.with_values(self.patch_embedding(tiles.values))
        if self.class_embedding is not None:
            states = Jagged.of([torch.cat([self.class_embedding[None], tile]) for tile in states])
        if self.position_embedding is None:
            return states
        table = self.position_embedding.weight
        if positions is not None:
            added = table[kernels.upload(positions, table.device)]
        elif self.stretch:
            added = torch.cat([stretch_table(table, grid, "bilinear", align_corners=True) for grid in tiles.grids])
        else:
            added = table.repeat(len(tiles), 1)
        return states.with_values(states.values + added.to(table.dtype))


class TileAttention(nn.Module):
    int8 = False  # whether the kernels may round its products so

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        parts = dict.fromkeys(("q_proj", "k_proj", "v_proj"), config.width)
        self.qkv_proj = FusedLinear(config.width, parts, bias=config.qkv_bias)
        self.q_norm = RMSNorm(config.width, config.eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.width, config.eps) if config.qk_norm else nn.Identity()
        self.out_proj = Linear(config.width, config.width, bias=config.bias)
        self.heads = config.heads

    def forward(
        self, x: Tensor, offsets: tuple[int, ...], rotation: kernels.Rotation | None, residual: Tensor | None = None
    ) -> Tensor:
        q, k, v = self.qkv_proj(x).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)) for part in (self.q_norm(q), self.k_norm(k), v))
        if rotation is not None:
            q, k = kernels.rotate(q, rotation), kernels.rotate(k, rotation)
        attended = kernels.packed_attention(q, k, v, offsets, int8=self.int8)
        return self.out_proj(attended.flatten(1), residual=residual)


class _Layer(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.layer_norm1 = config.make_norm()
        self.self_attn = TileAttention(config)
        self.layer_norm2 = config.make_norm()
        mlp = GatedMLP if config.gated_mlp else MLP
        self.mlp = mlp(config.width, config.mlp_width, config.width, config.activation, bias=config.bias)
        self.scale1 = nn.Parameter(torch.empty(config.width)) if config.layer_scale else None
        self.scale2 = nn.Parameter(torch.empty(config.width)) if config.layer_scale else None

    def forward(self, x: Tensor, offsets: tuple[int, ...], rotation: kernels.Rotation | None) -> Tensor:
        if self.scale1 is None or self.scale2 is None:
            x = self.self_attn(self.layer_norm1(x), offsets, rotation, residual=x)
            return self.mlp(self.layer_norm2(x), residual=x)
        x = x.addcmul(self.self_attn(self.layer_norm1(x), offsets, rotation), self.scale1)
        return x.addcmul(self.mlp(self.layer_norm2(x)), self.scale2)
