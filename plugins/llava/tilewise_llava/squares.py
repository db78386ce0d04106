"""Two ways to make an image square, without the gigabytes that transformers needs for a long, thin one."""

import math

from PIL import Image

from tilewise.contract import Size

Color = tuple[int, ...]

_LARGEST_ENLARGEMENT = 2**25  # pixels; reached at about 300:1
_LONGEST_EXACT_PADDING = 2**14  # pixels a side; the work grows with its square
_STRIP = 2**22  # pixels
_FILTER_REACH = 5  # source pixels, for the widest of Pillow's filters when it enlarges


def center_crop(image: Image.Image, side: int, resample: int) -> Image.Image:
    """Scales the short side to `side` and keeps the middle."""
    scaled = Size(*(int(side * length / min(image.size)) for length in image.size))
    left, top = (scaled.width - side) // 2, (scaled.height - side) // 2
    if scaled.area <= max(_LARGEST_ENLARGEMENT, image.width * image.height):
        return image.resize(scaled, resample).crop((left, top, left + side, top + side))

    # Only the middle is enlarged, which can change a level by rounding. Pillow holds a box in float32, so the middle
    # is cut out first to keep its coordinates small.
    x0, x1, left_edge, right_edge = _source_span(left, side, image.width, scaled.width)
    y0, y1, top_edge, bottom_edge = _source_span(top, side, image.height, scaled.height)
    return image.crop((x0, y0, x1, y1)).resize((side, side), resample, (left_edge, top_edge, right_edge, bottom_edge))


def pad_to_square(image: Image.Image, side: int, resample: int, background: Color) -> Image.Image:
    """Centres the image on a square and scales that to `side`.

    Pillow scales a square's rows and then its columns. Taking the two passes apart gives the same pixels, and the
    square is never built.
    """
    length, transpose = max(image.size), Image.Transpose.TRANSPOSE
    if image.width >= image.height:
        columns = image.resize((side, image.height), resample).transpose(transpose)
        return _pad_rows(columns, length, side, resample, background).transpose(transpose)
    if length > _LONGEST_EXACT_PADDING:  # the columns go first, which rounds differently
        image = image.resize((image.width, side), resample)
    return _pad_rows(image, length, side, resample, background).resize((side, side), resample)


def _pad_rows(image: Image.Image, length: int, side: int, resample: int, background: Color) -> Image.Image:
    """Centres each row in `length` pixels and scales it to `side`, a strip of rows at a time."""
    result = Image.new("RGB", (side, image.height))
    strip = Image.new("RGB", (length, min(image.height, math.ceil(_STRIP / length))), background)
    for top in range(0, image.height, strip.height):
        strip.paste(image, ((length - image.width) // 2, -top))
        result.paste(strip.resize((side, strip.height), resample), (0, top))
    return result


def _source_span(start: int, side: int, source: int, scaled: int) -> tuple[int, int, float, float]:
    """Along one axis: the source pixels that decide `side` scaled ones from `start`, and their edges among those."""
    low, high = start * source / scaled, (start + side) * source / scaled
    first, end = max(0, math.floor(low) - _FILTER_REACH), min(source, math.ceil(high) + _FILTER_REACH)
    return first, end, low - first, high - first
