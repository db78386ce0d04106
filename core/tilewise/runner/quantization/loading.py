"""Filling a model in which some linear layers are quantized."""

from collections.abc import Callable, Sequence

import torch

from tilewise.contract.errors import CheckpointError
from tilewise.contract.spec import ModelSpec
from tilewise.layers.basic import FusedLinear, Linear
from tilewise.layers.vit import TileAttention
from tilewise.runner.quantization.files import QuantizedFiles
from tilewise.runner.quantization.linear import Part, QuantizedLinear
from tilewise.runner.weights import Model, Source, WeightReader, as_parts, fill, own_share, row_order
from tilewise_kernels.quantized import QuantizedMatrix, to_int8


def load_quantized(
    model: Model, spec: ModelSpec, files: QuantizedFiles, dtype: torch.dtype, device: torch.device
) -> int:
    """Returns the bytes taken."""
    reader = WeightReader(spec, files)

    def quantized(name: str, shape: Sequence[int]) -> QuantizedMatrix | None:
        if (source := reader.source(name)) not in files.quantized:
            return None
        try:
            order = row_order(reader.names, source, shape)
        except CheckpointError:  # the plugin computes with the values, so it gets them dequantized
            return None
        matrix = files.matrix(source)
        if list(matrix.shape) != list(shape):
            raise CheckpointError(f"{source} has shape {list(matrix.shape)}, but the config implies {list(shape)}")
        reader.theirs.unread.discard(source)
        return matrix if order.equal(torch.arange(len(order))) else matrix.rows(order)

    def parts(module: Linear, name: str) -> Sequence[Part] | None:
        shapes = reader.stored_shapes(module, name, module.weight.shape)
        found = {own: matrix for own, shape in shapes.items() if (matrix := quantized(own, shape))}
        if not found:
            return None
        for own in found if module.bias is None else ():  # AutoGPTQ saves a bias of zeros where there is none
            if (bias := reader.source(own).removesuffix("weight") + "bias") in reader.theirs and not files[bias].any():
                reader.theirs.unread.discard(bias)
        whole = (
            _split(module, found[name])
            if name in found
            else [found.get(n) or reader.read(n, shapes[n]) for n in shapes]
        )
        return _own_share(module, whole)

    taken = _materialize(model, parts, reader.parts, dtype, device)
    reader.check()
    return taken


def load_as_int8(model: Model, source: Source, dtype: torch.dtype, device: torch.device) -> int:
    """Returns the bytes taken. Patch embeddings stay as they are: they are small, and they read the pixels.

    Only the vision model's inputs are rounded. The decoder's would cost most accuracy and gain little speed.
    """

    def parts(module: Linear, name: str) -> Sequence[Part] | None:
        if module.weight.ndim > 2:
            return None
        own = own_share(module, source(module, name, module.weight.shape))
        return [to_int8(part, device, round_inputs=name.startswith("vision.")) for part in own]

    for module in model.modules():
        if isinstance(module, TileAttention):
            module.int8 = True
    return _materialize(model, parts, source, dtype, device)


@torch.no_grad()
def _materialize(
    model: Model,
    parts: Callable[[Linear, str], Sequence[Part] | None],  # this rank's share of a weight, if any of it is quantized
    source: Source,
    dtype: torch.dtype,
    device: torch.device,
) -> int:
    taken = 0
    for prefix, module in list(model.named_modules()):
        if isinstance(module, Linear) and (own := parts(module, f"{prefix}.weight")):
            biases = None if module.bias is None else source(module, f"{prefix}.bias", module.bias.shape)
            bias = None if biases is None else torch.cat(list(own_share(module, biases))).cpu()
            layer = QuantizedLinear(own, bias, dtype, device)
            model.set_submodule(prefix, layer)
            taken += layer.nbytes
        else:
            taken += fill(module, prefix, source, dtype, device)
    return taken


def _split(module: Linear, matrix: QuantizedMatrix) -> list[QuantizedMatrix]:
    if not isinstance(module, FusedLinear):
        return [matrix]
    return [matrix.rows(rows) for rows in as_parts(module, torch.arange(matrix.shape[0]))]


def _own_share(module: Linear, parts: Sequence[Part]) -> Sequence[Part]:
    if (share := module.share) is None:
        return parts

    def cut(part: Part, own: range) -> Part:
        if not isinstance(part, QuantizedMatrix):
            return part.narrow(share.dim, own.start, len(own))
        return (part.columns if share.dim else part.rows)(slice(own.start, own.stop))

    return list(map(cut, parts, share.ranges))
