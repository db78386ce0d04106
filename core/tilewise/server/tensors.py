"""The tensors of an `image_embeds` part: base64 of a safetensors file, or of what `torch.save` writes."""

import base64
import io
import pickletools
import zipfile
from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor

from tilewise.contract.errors import InputError

_STORAGES = {
    "torch FloatStorage": torch.float32,
    "torch HalfStorage": torch.float16,
    "torch BFloat16Storage": torch.bfloat16,
    "torch DoubleStorage": torch.float64,
    "torch LongStorage": torch.int64,
    "torch IntStorage": torch.int32,
}
_PARAMETER, _TENSOR = "torch._utils _rebuild_parameter", "torch._utils _rebuild_tensor_v2"
_MAX_PICKLE_BYTES = 4096
_MAX_AXES = 4
_MAX_ITEMS = 4096  # each image or size along a first axis becomes an object of its own


def read_embeds(given: str | Mapping[str, object]) -> dict[str, object]:
    """The dict form that intake takes. No string is left in it."""
    if isinstance(given, str):
        fields: dict[str, object] = dict(_load(given, "image_embeds"))
    else:
        fields = {name: _one(value, name) if isinstance(value, str) else value for name, value in given.items()}
    for name, value in fields.items():
        if isinstance(value, Tensor) and (name != "image_embeds" or value.ndim > 2):
            items = len(value) if name == "image_embeds" else value.numel()
            if items > _MAX_ITEMS:
                raise InputError(f"{name[:40]} has {items:,} items, but the limit is {_MAX_ITEMS}; send fewer images")
    return fields


def _one(text: str, name: str) -> Tensor:
    tensors = _load(text, name)
    if name not in tensors:
        raise InputError(f"{name[:40]} holds {len(tensors)} tensors; give one")
    return tensors[name]


def _load(text: str, name: str) -> dict[str, Tensor]:
    """A file's only tensor is called `name`."""
    try:
        data = base64.b64decode(text)
        is_safetensors = data[8:9] == b"{"  # where a zip file has its compression method
        tensors = safetensors.torch.load(data) if is_safetensors else {name: _from_torch_save(data)}
    except Exception as error:  # three parsers, each with its own classes
        raise InputError(
            f"{name[:40]} must be base64 of one dense tensor from torch.save, or of a safetensors file "
            f"({str(error)[:200]})"
        ) from None
    for tensor in tensors.values():
        if tensor.dtype not in _STORAGES.values() or not tensor.numel() or tensor.ndim > _MAX_AXES:
            raise InputError(
                f"{name[:40]} is {tensor.dtype} of shape {list(tensor.shape)[:8]}, but must have 1 to {_MAX_AXES} axes "
                "and some values, of float32, float16, bfloat16 or float64, or for sizes int32 or int64"
            )
    return {name: next(iter(tensors.values()))} if len(tensors) == 1 else tensors


def _from_torch_save(data: bytes) -> Tensor:
    """The pickle is matched against the one form that a dense tensor has, and never run.

    `torch.load(weights_only=True)` runs no code, but a few bytes of pickle can still make it allocate without bound.
    """
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if any(info.compress_type != zipfile.ZIP_STORED for info in records.values()):
            raise ValueError("the archive is compressed")
        if "byteorder" in records and archive.read(records["byteorder"]) != b"little":
            raise ValueError("it is not little-endian")
        constants = _constants(archive.read(records["data.pkl"]))
        names = [value for value in constants if isinstance(value, str)]
        match [name for name in names if name not in (_PARAMETER, "collections OrderedDict")]:
            case [rebuild, "storage", storage_type, key, _device] if rebuild == _TENSOR and storage_type in _STORAGES:
                storage = torch.frombuffer(
                    bytearray(archive.read(records[f"data/{key}"])), dtype=_STORAGES[storage_type]
                )
            case _:
                raise ValueError("it holds something else")
    _, offset, *layout = (value for value in constants if isinstance(value, int))
    tensor = storage.as_strided(layout[: len(layout) // 2], layout[len(layout) // 2 :], offset)
    if tensor.numel() > storage.numel():
        raise ValueError("it is an expanded view; save tensor.contiguous()")
    return tensor


def _constants(pickled: bytes) -> list[object]:
    """The names, strings and whole numbers that a pickle holds, in order."""
    if len(pickled) > _MAX_PICKLE_BYTES:
        raise ValueError("it holds something else")
    steps = [(opcode.name, value) for opcode, value, _ in pickletools.genops(pickled) if opcode.name != "BINPUT"]
    if steps[-2][0] != "REDUCE":
        raise ValueError("it holds a list, a tuple or a dict")
    return [value for name, value in steps if name in ("GLOBAL", "BINUNICODE", "LONG1") or name.startswith("BININT")]
