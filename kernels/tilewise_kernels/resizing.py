"""Pillow's resize to the last bit, in vector instructions. Other libraries round otherwise, which changes answers."""

import logging
from collections.abc import Callable
from functools import cache

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

from tilewise_kernels.llvm.resample import BITS, LEAST_SIDE, resample

logger = logging.getLogger(__name__)

type Pixels = NDArray[np.uint8]  # [height, width, 3]
type _Reals = NDArray[np.float64]

_LONGEST_SIDE = 2**15  # beyond it, working out the weights takes more memory than Pillow needs
_BAND = 2**18  # pixels
_PILLOW, _LATEST_KNOWN = int(PIL.__version__.partition(".")[0]), 13


def _cubic(x: _Reals) -> _Reals:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


# How far each filter reaches, and its weight at a distance within that.
_FILTERS: dict[int, tuple[int, Callable[[_Reals], _Reals]]] = {
    Image.Resampling.BILINEAR: (1, lambda x: 1 - x),
    Image.Resampling.BICUBIC: (2, _cubic),
    Image.Resampling.LANCZOS: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


def _pixels_of(image: Image.Image | Pixels) -> Pixels:
    """An RGB image is copied a band at a time, because Pillow would make two more copies of the whole."""
    if not isinstance(image, Image.Image):
        return image
    pixels, step = np.empty((image.height, image.width, 3), np.uint8), -(-_BAND // image.width)
    for top in range(0, image.height, step):
        pixels[top : top + step] = np.asarray(image.crop((0, top, image.width, min(top + step, image.height))))
    return pixels


def resize(image: Image.Image | Pixels, size: tuple[int, int], method: int) -> Pixels:
    """`Image.resize` of an RGB image to (width, height). Pixels that have that size already are not copied."""
    width, height = _size_of(image)
    if (width, height) == size:
        return _pixels_of(image)
    if all(LEAST_SIDE <= side <= _LONGEST_SIDE for side in (width, height, *size)) and _agrees_with_pillow(method):
        return _resize(_pixels_of(image), size, method)
    return _pixels_of((image if isinstance(image, Image.Image) else Image.fromarray(image)).resize(size, method))


def _size_of(image: Image.Image | Pixels) -> tuple[int, int]:
    if isinstance(image, Image.Image):
        if image.mode != "RGB":
            raise ValueError(f"resize takes an image in mode RGB, not {image.mode}; convert it, or use Image.resize")
        return image.size
    if image.dtype != np.uint8 or image.shape[2:] != (3,):
        raise ValueError(f"resize takes uint8 [height, width, 3], not {image.dtype} {list(image.shape)}")
    return image.shape[1], image.shape[0]


def _resize(pixels: Pixels, size: tuple[int, int], method: int) -> Pixels:
    (height, width, _), lengths = pixels.shape, size[::-1]
    lost_rows, lost_columns = height - lengths[0], width - lengths[1]
    # Each pass rounds, so their order shows in the result.
    rows_first = lost_rows > 0 and (lost_rows > 2 * lost_columns if _PILLOW >= 13 else height > 100 * width)
    for axis in (0, 1) if rows_first else (1, 0):
        if pixels.shape[axis] != lengths[axis]:
            pixels = resample(pixels, axis, _taps(pixels.shape[axis], lengths[axis], method))
    return pixels


def _taps(inputs: int, outputs: int, method: int) -> NDArray[np.int32]:
    """Each step rounds as Pillow's does."""
    (support, weight), scale = _FILTERS[method], inputs / outputs
    stretch = max(scale, 1.0)
    centres = (np.arange(outputs)[:, None] + 0.5) * scale
    first, end = (np.trunc(centres + side * support * stretch + 0.5).clip(0, inputs) for side in (-1, 1))
    places = first + np.arange((end - first).max())
    distances = abs((places - centres + 0.5) * (1 / stretch))
    weights = np.where((places < end) & (distances < support), weight(distances), 0)
    weights /= weights.cumsum(1)[:, -1:]
    return np.hstack([first, end - first, weights * 2**BITS + np.copysign(0.5, weights)]).astype(np.int32)


@cache
def _agrees_with_pillow(method: int) -> bool:
    """A later Pillow may order its passes in another way, and a fork may round in another."""
    if method not in _FILTERS or _PILLOW > _LATEST_KNOWN:
        return False
    noise, size = np.random.default_rng(0).integers(0, 256, (101, 67, 3), np.uint8), (150, 43)
    agrees = _resize(noise, size, method).tobytes() == Image.fromarray(noise).resize(size, method).tobytes()
    if not agrees:
        logger.warning("this Pillow resizes in a way of its own, so it is used in place of the faster kernel")
    return agrees
