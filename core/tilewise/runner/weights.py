"""Building a model and filling it from a checkpoint, one weight at a time."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from tilewise.contract.checkpoint import Checkpoint
from tilewise.contract.errors import CheckpointError
from tilewise.contract.spec import ModelSpec, WeightMap
from tilewise.engine_args import EngineArgs
from tilewise.layers.basic import FusedLinear, Linear
from tilewise.layers.decoder import Decoder
from tilewise.layers.sharding import ALONE, Rank, Share
from tilewise.runner.quantization.settings import quantization_settings
from tilewise.runner.weight_files import Recorded, WeightFiles

# A module and the full name and shape of a parameter -> its whole value, one tensor for each part of a fused layer.
type Source = Callable[[nn.Module, str, torch.Size], Sequence[Tensor]]

_BUFFERS = [r"\.position_ids$", r"\.rotary_emb\.inv_freq$"]  # older versions of transformers saved these


class Model(nn.Module):
    """Without weights, until `load_checkpoint` or `load_weights` fills it."""

    def __init__(self, spec: ModelSpec, context: int, rank: Rank = ALONE) -> None:
        super().__init__()
        with torch.device("meta"):
            self.vision = spec.vision()
            self.decoder = Decoder(spec.decoder, context, rank)


class WeightReader:
    """Reads a checkpoint's weights as ours. Those missing, misshapen or left over are reported by their names."""

    def __init__(self, spec: ModelSpec, weights: Mapping[str, Tensor]) -> None:
        self.theirs = Recorded(weights)
        self.names, self._tied = spec.weights(self.theirs), spec.decoder.tied
        self._faults: list[str] = []

    def source(self, name: str) -> str:
        source = self.names.source(name)
        if name == "decoder.lm_head.weight" and self._tied and source not in self.theirs:
            return self.names.source("decoder.embed_tokens.weight")
        return source

    def stored_shapes(self, module: nn.Module, name: str, shape: Sequence[int]) -> dict[str, Sequence[int]]:
        """A parameter as it is saved: whole, or in the parts of a fused layer."""
        if isinstance(module, FusedLinear) and self.source(name) not in self.theirs:
            return {part: (rows, *shape[1:]) for part, rows in part_names(module, name).items()}
        return {name: shape}

    def read(self, name: str, shape: Sequence[int]) -> Tensor:
        source = self.source(name)
        try:
            tensor = self.names.read(self.theirs, source)
            if list(tensor.shape) == list(shape):
                return tensor
            self._faults.append(f"{source} has shape {list(tensor.shape)}, but the config implies {list(shape)}")
        except KeyError as error:
            self._faults.append(f"{error.args[0]} is missing")
        except RuntimeError as error:
            self._faults.append(f"{source} has the wrong shape: {error}")
        return torch.zeros(()).expand(*shape)  # go on, to report every fault at once

    def parts(self, module: nn.Module, name: str, shape: torch.Size) -> Sequence[Tensor]:
        shapes = self.stored_shapes(module, name, shape)
        tensors = [self.read(*stored) for stored in shapes.items()]
        return as_parts(module, tensors[0]) if name in shapes else tensors

    def check(self) -> None:
        unused = re.compile("|".join([*self.names.unused, *_BUFFERS]))
        left_over = [f"{name} is left over" for name in sorted(self.theirs.unread) if not unused.search(name)]
        if self._faults or left_over:
            shown = [*self._faults[:5], *left_over[:5]]  # a missing name and its left-over one tell how to map them
            more = f"; and {hidden} more" if (hidden := len(self._faults + left_over) - len(shown)) else ""
            raise CheckpointError(f"the weights do not match the config: {'; '.join(shown)}{more}")


def load_checkpoint(
    model: Model, checkpoint: Checkpoint, spec: ModelSpec, args: EngineArgs, dtype: torch.dtype, device: torch.device
) -> tuple[int, Collection[str]]:
    """Fills the model as the options say. Returns the bytes taken, and the checkpoint's weight names."""
    settings, materialize = quantization_settings(checkpoint, args.quantization), _materialize
    if settings or args.quantization:  # imported late, so that other models do not wait for it
        from tilewise.runner.quantization import files, loading

        materialize = _materialize if settings else loading.load_as_int8
    if args.load_format == "dummy":
        return materialize(model, _random(dtype, device), dtype, device), ()
    if settings:
        format_ = files.format_of(settings)  # a refusal comes before the download
        quantized = files.QuantizedFiles(WeightFiles(checkpoint.weight_files()), format_)
        return loading.load_quantized(model, spec, quantized, dtype, device), frozenset(quantized)
    reader = WeightReader(spec, WeightFiles(checkpoint.weight_files()))
    taken = materialize(model, reader.parts, dtype, device)
    reader.check()
    return taken, frozenset(reader.theirs)


def load_weights(
    model: Model, spec: ModelSpec, weights: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device
) -> int:
    """From weights that are not quantized. Returns the bytes taken."""
    reader = WeightReader(spec, weights)
    taken = _materialize(model, reader.parts, dtype, device)
    reader.check()
    return taken


def _random(dtype: torch.dtype, device: torch.device) -> Source:
    """The same weights every time and on any number of ranks, scaled so that activations stay in range."""
    generator = torch.Generator(device).manual_seed(0)

    def source(module: nn.Module, name: str, shape: torch.Size) -> Sequence[Tensor]:
        whole = torch.empty(shape, dtype=dtype, device=device)
        if len(shape) == 1:
            return as_parts(module, whole.fill_(0 if name.endswith("bias") else 1))
        bound = (3 / shape[1:].numel()) ** 0.5
        return as_parts(module, whole.uniform_(-bound, bound, generator=generator))

    return source


def part_names(module: FusedLinear, name: str) -> dict[str, int]:
    """The names that a fused parameter's parts have when they are saved apart, with their rows."""
    parent, _, kind = name.rsplit(".", 2)
    return {f"{parent}.{part}.{kind}": rows for part, rows in module.parts.items()}


def as_parts(module: nn.Module, whole: Tensor) -> Sequence[Tensor]:
    return whole.split(list(module.parts.values())) if isinstance(module, FusedLinear) else [whole]


def own_share(module: nn.Module, parts: Sequence[Tensor]) -> Sequence[Tensor]:
    """Views of what this rank holds of a parameter's parts."""
    share: Share | None = getattr(module, "share", None)
    if share is None:
        return parts
    if share.dim >= parts[0].ndim:  # a bias behind divided inputs enters the sum over ranks once
        return parts if share.ranges[0].start == 0 else [torch.zeros_like(part) for part in parts]
    return [part.narrow(share.dim, own.start, len(own)) for part, own in zip(parts, share.ranges, strict=True)]


def row_order(names: WeightMap, source: str, shape: Sequence[int]) -> Tensor:  # [shape[0]]
    """For each of our rows, the row of the checkpoint's weight that a plugin's `read` takes it from.

    It is found by showing `read` a weight of row numbers, so that plugins need not know of adapters or quantization.
    """
    numbers = torch.arange(shape[0], dtype=torch.float32)
    probe = numbers.view(-1, *[1] * (len(shape) - 1)).expand(*shape)
    try:
        order = names.read({source: probe}, source).flatten(1)
    except (KeyError, RuntimeError) as error:
        raise CheckpointError(f"{source} is put together from several weights: {error}") from error
    if not (order[:, 0].equal(order[:, -1]) and order[:, 0].sort().values.equal(numbers)):
        raise CheckpointError(f"{source} is changed on loading by more than the order of its rows")
    return order[:, 0].long()


@torch.no_grad()
def fill(module: nn.Module, prefix: str, source: Source, dtype: torch.dtype, device: torch.device) -> int:
    """Gives one module its own parameters, copied straight to the device. Returns their bytes."""
    taken = 0
    for name, parameter in list(module.named_parameters(recurse=False)):
        parts = own_share(module, source(module, f"{prefix}.{name}", parameter.shape))
        lengths = [len(part) for part in parts]
        target = torch.empty(sum(lengths), *parts[0].shape[1:], dtype=dtype, device=device)
        for rows, part in zip(target.split(lengths), parts, strict=True):
            rows.copy_(part)
        setattr(module, name, nn.Parameter(target, requires_grad=False))
        taken += target.nbytes
    for name, buffer in list(module.named_buffers(recurse=False)):
        setattr(module, name, buffer.to(device))
    if isinstance(module, Linear):
        module.pack()
    return taken


def _materialize(model: Model, source: Source, dtype: torch.dtype, device: torch.device) -> int:
    return sum(fill(module, prefix, source, dtype, device) for prefix, module in model.named_modules())
