"""Building a model and filling it from a checkpoint, one weight at a time."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from tilewise.contract.errors import CheckpointError
from tilewise.contract.spec import ModelSpec
from tilewise.layers.basic import FusedLinear, Linear
from tilewise.layers.decoder import Decoder

_BUFFERS = [r"\.position_ids$", r"\.rotary_emb\.inv_freq$"]  # older versions of transformers saved these


class Model(nn.Module):
    """Without weights, until `load_weights` or `randomize` fills it."""

    def __init__(self, spec: ModelSpec, context: int) -> None:
        super().__init__()
        with torch.device("meta"):
            self.vision = spec.vision()
            self.decoder = Decoder(spec.decoder, context)


class WeightFiles(Mapping[str, Tensor]):
    """Maps each weight from its file when asked, so a file's pages do not stay resident beside the model."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._readers: dict[str, Callable[[], Tensor]] = {}
        for file in files:
            if file.suffix == ".bin":
                tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
                self._readers |= {name: partial(tensors.__getitem__, name) for name in tensors}
                continue
            try:
                with safe_open(file, "pt") as opened:
                    self._readers |= {name: partial(_read, file, name) for name in opened.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise CheckpointError(f"{file} is damaged ({error}); download it again") from error

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def _read(file: Path, name: str) -> Tensor:
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(name)


class _Recorded(Mapping[str, Tensor]):
    """Remembers which weights have not been read."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self._names = frozenset(weights)
        self.unread = set(weights)

    def __getitem__(self, name: str) -> Tensor:
        self.unread.discard(name)
        return self._weights[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


def load_weights(
    model: Model, spec: ModelSpec, weights: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device
) -> None:
    """Raises `CheckpointError`, in the checkpoint's own names, for weights that are missing, misshapen or left over."""
    theirs = _Recorded(weights)
    names = spec.weights(theirs)
    faults: list[str] = []

    def copy(name: str, target: Tensor) -> None:
        source = names.source(name)
        if name == "decoder.lm_head.weight" and spec.decoder.tied and source not in theirs:
            source = names.source("decoder.embed_tokens.weight")
        try:
            tensor = names.read(theirs, source)
        except KeyError as error:
            faults.append(f"{error.args[0]} is missing")
        except RuntimeError as error:
            faults.append(f"{source} has the wrong shape: {error}")
        else:
            if tensor.shape == target.shape:
                target.copy_(tensor)
            else:
                faults.append(f"{source} has shape {list(tensor.shape)}, but the config implies {list(target.shape)}")

    def fill(module: nn.Module, name: str, target: Tensor) -> None:
        if isinstance(module, FusedLinear) and names.source(name) not in theirs:
            parent, _, kind = name.rsplit(".", 2)
            for part, rows in zip(module.parts, target.split(list(module.parts.values())), strict=True):
                copy(f"{parent}.{part}.{kind}", rows)
        else:
            copy(name, target)

    _materialize(model, fill, dtype, device)
    unused = re.compile("|".join([*names.unused, *_BUFFERS]))
    faults += [f"{name} is left over" for name in sorted(theirs.unread) if not unused.search(name)]
    if faults:
        more = f"; and {len(faults) - 10} more" if len(faults) > 10 else ""
        raise CheckpointError(f"the weights do not match the config: {'; '.join(faults[:10])}{more}")


def randomize(model: Model, dtype: torch.dtype, device: torch.device) -> None:
    """The same weights every time, scaled so that activations neither vanish nor overflow."""
    generator = torch.Generator(device).manual_seed(0)

    def fill(module: nn.Module, name: str, target: Tensor) -> None:
        if target.ndim > 1:
            bound = (3 / target[0].numel()) ** 0.5
            target.uniform_(-bound, bound, generator=generator)
        else:
            target.fill_(0 if name.endswith("bias") else 1)

    _materialize(model, fill, dtype, device)


@torch.no_grad()
def _materialize(
    model: Model, fill: Callable[[nn.Module, str, Tensor], None], dtype: torch.dtype, device: torch.device
) -> None:
    for prefix, module in model.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            target = torch.empty(parameter.shape, dtype=dtype, device=device)
            fill(module, f"{prefix}.{name}", target)
            setattr(module, name, nn.Parameter(target, requires_grad=False))
        if isinstance(module, Linear):
            module.pack()
