"""Embeddings in the forms that users pass them, and the check of their values."""

import hashlib
import reprlib
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from tilewise.contract.errors import InputError
from tilewise.contract.geometry import Grid, Size
from tilewise.contract.plan import ImageEmbeddings

_LARGEST = 2**15
_SIZE_KEYS = ("image_sizes", "image_size_list")

# Many requests with the same embeddings keep one copy between them.
_copies = weakref.WeakValueDictionary[bytes, Tensor]()


def split_images(data: object) -> list[object]:
    """One item per image, from what stands under `multi_modal_data["image"]`."""
    if data is None:
        return []
    if isinstance(data, Mapping):
        return list(_from_mapping(data))
    if isinstance(data, list | tuple):
        return [image for item in data for image in _from_list_item(item)]
    return list(_from_mapping({"image_embeds": data})) if _is_embeddings(data) else [data]


def checked(item: ImageEmbeddings, widths: Collection[int]) -> tuple[ImageEmbeddings, bytes]:
    """A copy that the caller can no longer change, and its digest."""
    values = item.values
    if not _is_embeddings(values) or values.ndim < 2 or not values.numel():
        raise InputError(f"embeddings are a float tensor of [rows, width], not {_describe(values)}")
    if values.shape[-1] not in widths:
        expected = " or ".join(map(str, widths))
        raise InputError(
            f"embeddings of shape {list(values.shape)} are {values.shape[-1]} wide, but must be {expected}"
        )
    values = values.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    # Larger values could overflow, and a NaN reaches back through attention into blocks that other requests share.
    if not (largest := float(values.float().abs().max())) <= _LARGEST:
        raise InputError(f"the embeddings hold NaN or a value beyond {_LARGEST} (the largest is {largest:g})")
    digest = hashlib.sha256(f"{values.dtype}{values.shape}".encode())
    digest.update(values.flatten().view(torch.uint8).numpy().data)
    values = _copies.setdefault(digest.digest(), values)
    return ImageEmbeddings(values, None if item.size is None else _size(item.size), item.grid), digest.digest()


def _is_embeddings(item: object) -> bool:
    return isinstance(item, Tensor) and item.is_floating_point()


def _describe(item: object) -> str:
    return f"{item.dtype} of {list(item.shape)}" if isinstance(item, Tensor) else type(item).__name__


def _from_list_item(item: Any) -> list[Any]:
    if isinstance(item, Mapping):
        return _from_mapping(item)
    return [ImageEmbeddings(item) if _is_embeddings(item) else item]


def _from_mapping(data: Mapping[str, Any]) -> list[ImageEmbeddings]:
    if data.keys() == {"image_embeds", "image_grid_thw"}:
        return _split_by_grids(data["image_embeds"], data["image_grid_thw"])
    if "image_embeds" not in data or not data.keys() <= {"image_embeds", *_SIZE_KEYS}:
        raise InputError(
            f"embeddings take image_embeds with image_sizes or image_grid_thw, not {reprlib.repr(list(data))}"
        )
    values = data["image_embeds"]
    sizes = next((_sizes(data[key]) for key in _SIZE_KEYS if data.get(key) is not None), None)
    if isinstance(values, list | tuple):
        items = list(values)
    elif not isinstance(values, Tensor) or values.ndim < 3 or (sizes is not None and len(sizes) == 1):
        items = [values]  # with one size, a first axis counts that image's tiles
    else:
        items = list(values.unbind())
    if sizes is not None and len(sizes) != len(items):
        raise InputError(
            f"{len(items)} embeddings, but {len(sizes)} image sizes; give a list with one tensor per image"
        )
    return [ImageEmbeddings(item, sizes[index] if sizes else None) for index, item in enumerate(items)]


def _split_by_grids(values: Any, grids: Any) -> list[ImageEmbeddings]:
    """The rows of several images may come end to end. Each then has as many as its share of the patches."""
    try:
        frames, *sides = torch.as_tensor(grids).reshape(-1, 3).T.tolist()
    except (TypeError, ValueError, RuntimeError):
        frames, sides = [], []
    if set(frames) != {1}:
        raise InputError(f"image_grid_thw holds (1, rows, columns) for each image, not {reprlib.repr(grids)}")
    cells = [Grid(*_size(pair)) for pair in zip(*sides, strict=True)]
    if isinstance(values, Tensor) and values.ndim >= 2:
        values, patches = values.flatten(0, -2), sum(grid.area for grid in cells)
        if any(len(values) * grid.area % patches for grid in cells):
            raise InputError(f"{len(values)} rows do not divide among the grids {reprlib.repr(grids)}")
        values = values.split([len(values) * grid.area // patches for grid in cells])
    if not isinstance(values, list | tuple) or len(values) != len(cells):
        raise InputError(f"{len(cells)} grids need one tensor of rows, or a list of {len(cells)}")
    return [ImageEmbeddings(item, grid=grid) for item, grid in zip(values, cells, strict=True)]


def _sizes(sizes: Any) -> list[Size]:
    sizes = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    if isinstance(sizes, list | tuple) and not any(isinstance(side, int) for side in sizes):
        return [_size(size) for size in sizes]
    return [_size(sizes)]


def _size(size: Any) -> Size:
    match size.tolist() if hasattr(size, "tolist") else size:
        case (int(width), int(height)) if 0 < min(width, height) <= max(width, height) < 2**31:
            return Size(width, height)
    raise InputError(f"an image size is (width, height) in whole pixels, not {reprlib.repr(size)}")
