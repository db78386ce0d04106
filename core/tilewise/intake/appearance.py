"""What a viewer does between a file's samples and the screen: orientation, bit depth, colour and transparency."""

import hashlib
import io
import threading

import cachetools
import numpy as np
from PIL import ExifTags, Image, ImageCms

from tilewise.contract.geometry import Size

INFO_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp", "icc_profile", "transparency")
"""The entries of an image's `info` that decide how it looks."""

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_STRAIGHT_ALPHA = {"RGBa": "RGBA", "La": "LA"}


def pending_orientation(image: Image.Image) -> int:
    """The EXIF orientation that `info` asks for. The image is neither loaded nor changed."""
    carrier = Image.Image()
    carrier.info = image.info
    try:
        exif = carrier.getexif()
        orientation = exif.get(ExifTags.Base.Orientation)
        if orientation in _SIDEWAYS and image.format is None and _was_turned_by_hand(image, exif):
            return 1
    except Exception:  # viewers show a picture whatever is wrong with its EXIF
        return 1
    return int(orientation) if orientation in _TURNS else 1


def _was_turned_by_hand(image: Image.Image, exif: Image.Exif) -> bool:
    """`rotate` and `transpose` leave the tag in place, but a camera also records the size that it stored."""
    camera = exif.get_ifd(ExifTags.IFD.Exif)
    stored = (camera.get(ExifTags.Base.ExifImageWidth), camera.get(ExifTags.Base.ExifImageHeight))
    return image.width != image.height and stored == (image.height, image.width)


def turned(size: Size, orientation: int) -> Size:
    return Size(width=size.height, height=size.width) if orientation in _SIDEWAYS else size


def as_shown(image: Image.Image, orientation: int) -> Image.Image:
    """Upright, opaque, 8-bit sRGB with no metadata. Takes `image` over, and keeps its pixels if they are all that."""
    profile = image.info.get("icc_profile")
    image, alpha = _split_alpha(image)
    image = _to_srgb(image, profile)
    if alpha is not None:
        paper = Image.new("RGB", image.size, "white")
        paper.paste(image, mask=alpha)
        image = paper
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    plain = image._new(image.im)  # a file's reader would miss its `info`
    plain.info = {}
    return plain


def _split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """The colours as L, RGB or CMYK, and the opacity if there is any."""
    alpha = None
    if image.mode.startswith(("I", "F")):
        if (key := image.info.get("transparency")) is not None:
            alpha = Image.fromarray(np.asarray(image) != key)
        return _to_eight_bits(image), alpha
    base = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data and base != "CMYK":
        image = _in_mode(image, _STRAIGHT_ALPHA.get(image.mode, f"{base}A"))
        alpha = image.getchannel("A")
    return _in_mode(image, base), alpha


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which leaves a 16-bit picture white."""
    values = np.array(image, dtype=np.float32)
    black, white = 0.0, 65535.0
    if not image.mode.startswith("I;16"):
        # I and F declare no range, so take the first customary one that fits, or else the values' own.
        finite = np.isfinite(values)
        low, high = float(values.min(where=finite, initial=0)), float(values.max(where=finite, initial=0))
        # Resampling makes floats overshoot their range.
        whites, slack = ((1, 255, 65535), 0.25) if image.mode == "F" else ((255, 65535), 0)
        fitting = ((0, top) for top in whites if -slack * top <= low and high <= (1 + slack) * top)
        black, white = next(fitting, (low, high))
    scale = 255 / (white - black)
    np.nan_to_num(values, copy=False, nan=black).clip(black, white, out=values)
    values *= scale
    values -= black * scale
    return Image.fromarray(values.round(out=values).astype(np.uint8))


def _to_srgb(image: Image.Image, profile: object) -> Image.Image:
    transform = _transform(profile, image.mode) if isinstance(profile, bytes) else None
    return _in_mode(image, "RGB") if transform is None else transform.apply(image)


@cachetools.cached(
    cachetools.LRUCache(maxsize=16),
    key=lambda profile, mode: (hashlib.sha256(profile).digest(), mode),
    lock=threading.Lock(),
)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that changes nothing, or that viewers ignore: a damaged one, or one for other channels."""
    # Little CMS's shortcut for grey loses the shadows.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags
        )
    except ImageCms.PyCMSError:
        return None
    return None if mode == "RGB" and _is_identity(transform) else transform


def _is_identity(transform: ImageCms.ImageCmsTransform) -> bool:
    """The many sRGB profiles differ in name and in rounding, so they are known by what they do."""
    colours = (np.indices((16, 16, 16), dtype=np.uint8) * 17).reshape(3, 64, 64).transpose(1, 2, 0)
    result = np.asarray(transform.apply(Image.fromarray(colours)), dtype=np.int16)
    return bool(np.abs(result - colours).max() <= 2)
