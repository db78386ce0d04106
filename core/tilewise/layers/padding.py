"""Padding an image to a square, without the gigabytes that the square of a long, thin one would take."""

import math

from PIL import Image

Color = tuple[int, ...]

_LONGEST_EXACT_PADDING = 2**14  # pixels a side; the work grows with its square
_STRIP = 2**22  # pixels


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
