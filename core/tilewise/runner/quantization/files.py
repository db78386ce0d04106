"""A quantized checkpoint under the names of an ordinary one, which are the names that plugins know."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tilewise.contract.errors import CheckpointError
from tilewise.runner.quantization.awq import AWQ
from tilewise.runner.quantization.bitsandbytes import BitsAndBytes
from tilewise.runner.quantization.compressed_tensors import FP8, CompressedTensors
from tilewise.runner.quantization.format import Format
from tilewise.runner.quantization.gptq import GPTQ
from tilewise_kernels.quantized import QuantizedMatrix

_FORMATS: dict[str, type[Format]] = {
    "compressed-tensors": CompressedTensors,
    "fp8": FP8,
    "awq": AWQ,
    "gptq": GPTQ,
    "bitsandbytes": BitsAndBytes,
}


def format_of(settings: Mapping[str, Any]) -> Format:
    if (method := settings["quant_method"]) not in _FORMATS:
        raise CheckpointError(
            f"the checkpoint is quantized by {method}, but Tilewise supports {', '.join(_FORMATS)}; "
            "use another quantization of the model"
        )
    return _FORMATS[method](settings)


class QuantizedFiles(Mapping[str, Tensor]):
    """Each quantized layer shows one `weight`. Indexing dequantizes it, and `matrix` does not."""

    def __init__(self, stored: Mapping[str, Tensor], format_: Format) -> None:
        self._stored, self._format = stored, format_
        names = set(stored)
        layers = {name.removesuffix(mark) for name in names for mark in format_.marks if name.endswith(f".{mark}")}
        kinds = (*format_.marks, *format_.tensors)
        self.quantized = {f"{layer}weight": {k: layer + k for k in kinds if layer + k in names} for layer in layers}
        hidden = {name for layer in self.quantized.values() for name in layer.values()}
        plain = [name for name in stored if name not in hidden and name.rpartition(".")[2] not in format_.unused]
        self._names = [*plain, *sorted(self.quantized)]

    def matrix(self, name: str) -> QuantizedMatrix:
        layer = name.removesuffix(".weight")
        try:
            matrix = self._format.read({kind: self._stored[own] for kind, own in self.quantized[name].items()})
        except KeyError as error:
            raise CheckpointError(f"{layer}.{error.args[0]} is missing") from error
        except CheckpointError:
            raise
        except (ValueError, IndexError, RuntimeError, ZeroDivisionError) as error:
            raise CheckpointError(f"the quantized tensors of {layer} are damaged: {error}") from error
        # The kernels check nothing.
        if not 0 <= matrix.groups.min() <= matrix.groups.max() < matrix.scales.shape[1]:
            raise CheckpointError(f"the group indices of {layer} go beyond its {matrix.scales.shape[1]} groups")
        self._format.require("scales of", matrix.scales.dtype, [torch.float32, torch.bfloat16, torch.float16])
        return matrix

    def __getitem__(self, name: str) -> Tensor:
        return self.matrix(name).dequantize() if name in self.quantized else self._stored[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
