"""CLIP's centre crop, without the gigabytes that transformers needs for a long, thin image."""

import math

from PIL import Image

from tilewise.contract.geometry import Size
from tilewise_kernels import resize

_LARGEST_ENLARGEMENT = 2**25  # pixels; reached at about 300:1
_FILTER_REACH = 5  # source pixels, for the widest of Pillow's filters when it enlarges


def center_crop(image: Image.Image, side: int, resample: int) -> Image.Image:
    """Scales the short side to `side` and keeps the middle."""
    scaled = Size(*(int(side * length / min(image.size)) for length in image.size))
    left, top = (scaled.width - side) // 2, (scaled.height - side) // 2
    if scaled.area <= max(_LARGEST_ENLARGEMENT, image.width * image.height):
        return Image.fromarray(resize(image, scaled, resample)[top : top + side, left : left + side])

    # Only the middle is enlarged, which can change a level by rounding. Pillow holds a box in float32, so the middle
    # is cut out first to keep its coordinates small.
    x0, x1, left_edge, right_edge = _source_span(left, side, image.width, scaled.width)
    y0, y1, top_edge, bottom_edge = _source_span(top, side, image.height, scaled.height)
    return image.crop((x0, y0, x1, y1)).resize((side, side), resample, (left_edge, top_edge, right_edge, bottom_edge))


def _source_span(start: int, side: int, source: int, scaled: int) -> tuple[int, int, float, float]:
    """Along one axis: the source pixels that decide `side` scaled ones from `start`, and their edges among those."""
    low, high = start * source / scaled, (start + side) * source / scaled
    first, end = max(0, math.floor(low) - _FILTER_REACH), min(source, math.ceil(high) + _FILTER_REACH)
    return first, end, low - first, high - first
