"""From a PEFT file to an update for each of our modules that it touches."""

import json
import math
import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import tilewise_kernels as kernels
from tilewise.contract.errors import InputError
from tilewise.contract.spec import WeightMap
from tilewise.intake.lora import Adapter
from tilewise.layers.basic import FusedLinear, Linear, RMSNorm
from tilewise.layers.decoder import TokenEmbedding
from tilewise.runner.weight_files import Recorded, WeightFiles
from tilewise.runner.weights import Model, as_parts, fill, own_share, part_names, row_order

type Update = Callable[[Tensor, Tensor], Tensor]  # a module's input and output -> the adapted output

_KEY = re.compile(r"(.*?)\.(?:base_layer\.)?(lora_(?:embedding_)?[AB]|weight|bias)(?:\.weight)?")
_WRAPPERS = {"base_model", "model", "vision_model"}  # versions of transformers and PEFT nest these differently


class AdapterWeights:
    def __init__(self, adapter: Adapter, names: WeightMap, dtype: torch.dtype, device: torch.device) -> None:
        self._name, self._config = adapter.name, json.loads(adapter.config)
        self._names, self._dtype, self._device = names, dtype, device
        self._tensors = Recorded(WeightFiles([adapter.file]))
        self._keys: dict[tuple[str, ...], dict[str, str]] = {}  # a module's path -> the kind of tensor -> its key
        for key in self._tensors:
            if match := _KEY.fullmatch(key):
                self._keys.setdefault(_path(match[1]), {})[match[2].replace("embedding_", "")] = key

    def updates(self, skeleton: Model) -> dict[str, list[Update]]:
        """By module name. `skeleton` is a model without weights, whose modules become the replacements."""
        updates: dict[str, list[Update]] = {}
        for name, module in skeleton.named_modules():
            if isinstance(module, Linear | TokenEmbedding | RMSNorm | nn.LayerNorm):
                low_rank = self._low_rank(name, module)  # first, because it reads the module's full shape
                if found := [update for update in (self._replacement(name, module), low_rank) if update]:
                    updates[name] = found
        if unmatched := sorted(self._tensors.unread):
            more = f" and {len(unmatched) - 5} more" if len(unmatched) > 5 else ""
            raise InputError(f"the adapter {self._name!r} has {', '.join(unmatched[:5])}{more}, which fit no layer")
        return updates

    def _find(self, name: str) -> dict[str, str]:
        """The keys for one of our weights. An adapter names it as the checkpoint or a bare language model does."""
        theirs = _path(self._names.source(name))[:-1]
        paths = [theirs]
        if name.startswith("decoder."):
            paths += [theirs[1:], _path(name)[1:-1], ("language_model", *_path(name)[1:-1])]
        return next((self._keys[path] for path in paths if path in self._keys), {})

    def _replacement(self, name: str, module: nn.Module) -> Update | None:
        """A module that was trained whole: PEFT's `modules_to_save`."""
        keys = self._find(f"{name}.weight")
        if not keys.keys() >= dict(module.named_parameters()).keys():
            return None

        def source(module: nn.Module, name: str, shape: torch.Size) -> Sequence[Tensor]:
            theirs = self._names.source(name)
            tensor = self._checked(keys[name.rpartition(".")[2]], shape)
            return as_parts(module, self._names.read({theirs: tensor}, theirs))

        fill(module, name, source, self._dtype, self._device)
        return lambda x, _: module(x)

    def _low_rank(self, name: str, module: nn.Module) -> Update | None:
        if not isinstance(module, Linear | TokenEmbedding):
            return None
        outputs, *inputs = module.weight.shape
        weights = {f"{name}.weight": outputs}
        if isinstance(module, FusedLinear) and not self._find(f"{name}.weight"):
            weights = part_names(module, f"{name}.weight")
        if not any(self._find(weight).keys() >= {"lora_A", "lora_B"} for weight in weights):
            return None
        if isinstance(module, TokenEmbedding):
            down, up = self._factors(f"{name}.weight", (*inputs, outputs))
            table, up = self._place(own_share(module, [down.T])), self._place([up])
            return lambda ids, y: y.addmm(module.look_up(ids, table), up.T)

        factors = [self._factors(weight, (rows, *inputs)) for weight, rows in weights.items()]
        downs = [torch.cat([down for down, _ in factors])]
        ups = as_parts(module, torch.block_diag(*(up for _, up in factors)))
        by_inputs = module.share is not None and module.share.dim == 1
        down = self._place(own_share(module, downs) if by_inputs else downs)
        up = self._place(ups if by_inputs else own_share(module, ups))
        first, second = kernels.pack_weight(down, None), kernels.pack_weight(up, None)
        return lambda x, y: kernels.linear(kernels.linear(x, first), second, residual=y)

    def _factors(self, name: str, shape: Sequence[int]) -> tuple[Tensor, Tensor]:  # [rank, inputs], [outputs, rank]
        """With the scale applied and the rows in our order; of rank 0 where the adapter leaves this weight alone."""
        keys = self._find(name)
        if not keys.keys() >= {"lora_A", "lora_B"}:
            return torch.zeros(0, math.prod(shape[1:])), torch.zeros(shape[0], 0)
        module = keys["lora_A"].partition(".lora_")[0]
        rank, alpha = (self._setting(module, *names) for names in (("r", "rank"), ("lora_alpha", "alpha")))
        down = self._checked(keys["lora_A"], (int(rank), *shape[1:])).flatten(1).float()
        up = self._checked(keys["lora_B"], (shape[0], int(rank), *[1] * (len(shape) - 2))).flatten(1).float()
        scale = alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        return down, up[row_order(self._names, self._names.source(name), shape)] * scale

    def _setting(self, module: str, default: str, kind: str) -> float:
        patterns = self._config.get(f"{kind}_pattern") or {}
        module = module.removeprefix("base_model.model.")
        matching = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(matching, self._config[default])

    def _checked(self, key: str, shape: Sequence[int]) -> Tensor:
        tensor = self._tensors[key]
        if list(tensor.shape) != list(shape):
            raise InputError(f"the adapter {self._name!r} has {key} of {list(tensor.shape)}, not {list(shape)}")
        return tensor

    def _place(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts)).to(self._device, self._dtype)


def _path(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _WRAPPERS)
