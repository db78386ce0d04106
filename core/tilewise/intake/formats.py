"""Image files: which formats are read, within which limits, and what their headers say.

`Image.open` is avoided because it would try any parser that the host program has registered.
"""

import io
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import SimpleNamespace
from typing import IO

from PIL import ExifTags, Image, ImageFile
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from tilewise.contract.errors import InputError
from tilewise.contract.geometry import Size
from tilewise.intake import appearance

MAX_PIXELS = 200_000_000  # the largest phone photographs are 16320x12240
MAX_SIDE = 1_000_000  # rows cost memory of their own, however short they are
MAX_FILE_BYTES = 1 << 30

_Reader = Callable[[IO[bytes]], ImageFile.ImageFile]


def check_size(size: Size) -> None:
    if min(size) < 1:
        raise InputError(f"the image is {size.width}x{size.height}; it needs at least one pixel")
    _check_limit(size)


def _check_limit(size: Size) -> None:
    if size.area > MAX_PIXELS or max(size) > MAX_SIDE:
        raise InputError(
            f"the image is {size.width}x{size.height}, but the limit is {MAX_PIXELS:,} pixels "
            f"and {MAX_SIDE:,} a side; scale it down"
        )


def check_length(length: int) -> None:
    if length > MAX_FILE_BYTES:
        raise InputError(f"the image file has {length:,} bytes, but the limit is {MAX_FILE_BYTES:,}; scale it down")


def _check_for_pillow(size: tuple[int, int], **options: bool) -> None:
    if _reading.get():
        _check_limit(Size(*size))
    else:
        _pillows_check(size, **options)


# Pillow's readers apply the host program's pixel limit. To change that variable would change it for all threads.
_reading = ContextVar("reading", default=False)
_pillows_check, Image._decompression_bomb_check = Image._decompression_bomb_check, _check_for_pillow


@contextmanager
def _own_limit() -> Iterator[None]:
    token = _reading.set(True)
    try:
        yield
    finally:
        _reading.reset(token)


@_own_limit()
def measure(data: bytes) -> Size:
    """The upright size of the first frame. No pixel is decoded."""
    image, orientation = _open(_File(data))
    if isinstance(image, TiffImageFile):
        return appearance.turned(_stored_size(image), image.getexif().get(ExifTags.Base.Orientation, 1))
    return appearance.turned(Size(*image.size), orientation)


@_own_limit()
def decode(data: bytes) -> Image.Image:
    """The first frame as a viewer shows it."""
    file = _File(data)
    image, orientation = _open(file)
    if isinstance(image, PngImageFile):
        _rescale_colour_key(image)
    if image.format == "HEIF" and ImageFile.LOAD_TRUNCATED_IMAGES:
        from pillow_heif import open_heif

        # The Pillow plugin would hide the codec's error and give a black picture.
        return appearance.as_shown(open_heif(data).to_pillow(), orientation)
    file.must_not_end = ImageFile.LOAD_TRUNCATED_IMAGES
    image.load()
    return appearance.as_shown(image, orientation)


@_own_limit()
def opens_as(data: bytes, image: Image.Image) -> bool:
    """Whether reading `data` afresh gives `image`, which a seek, a draft or an edit of its `info` would rule out."""
    reader = _reader(data)
    if reader is None:
        return False
    fresh = reader(io.BytesIO(data))
    return (fresh.tell(), fresh.size, fresh.mode) == (image.tell(), image.size, image.mode) and all(
        fresh.info.get(key) == image.info.get(key) for key in appearance.INFO_KEYS
    )


class _File(io.BytesIO):
    """Reports a file that ends early even where the host has told Pillow to make up the missing pixels."""

    must_not_end = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.must_not_end and not data and self.tell() >= len(self.getvalue()):
            raise OSError("image file is truncated")
        return data


def _open_avif(file: IO[bytes]) -> ImageFile.ImageFile:
    """From 13.1, Pillow hands its codec a limit of half the host's, which by default refuses 48 megapixels."""
    image = AvifImageFile(file)
    get_frame = image._decoder.get_frame
    image._decoder = SimpleNamespace(get_frame=lambda frame, *limit: get_frame(frame, *(MAX_PIXELS for _ in limit)))
    return image


def _open_heif(file: IO[bytes]) -> ImageFile.ImageFile:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise InputError(
            "a HEIC image needs the heic extra; run `pip install '.[heic]'` in Tilewise's source folder"
        ) from None
    reader: _Reader = HeifImageFile
    return reader(file)


_READERS: dict[bytes, _Reader] = {
    rb"\xff\xd8\xff": JpegImageFile,  # an MPO's first picture is a plain JPEG
    rb"\x89PNG\r\n\x1a\n": PngImageFile,
    rb"RIFF....WEBP": WebPImageFile,
    rb"GIF8[79]a": GifImageFile,
    rb"II[*+]\0|MM\0[*+]": TiffImageFile,
    rb"BM.{13}\0\0\0": BmpImageFile,
    rb"....ftyp(....){0,8}avi[fs]": _open_avif,
    rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)": _open_heif,
}


def _reader(data: bytes) -> _Reader | None:
    return next((reader for signature, reader in _READERS.items() if re.match(signature, data, re.DOTALL)), None)


def _open(file: _File) -> tuple[ImageFile.ImageFile, int]:
    """The image, not loaded, and the orientation that is still to apply once it is."""
    data = file.getvalue()
    if not data:
        raise InputError("the image file is empty")
    check_length(len(data))
    reader = _reader(data)
    if reader is None:
        raise InputError(
            "the file is not an image, or not in a supported format; use JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF or HEIC"
        )
    image = reader(file)
    check_size(Size(*image.size))
    if isinstance(image, TiffImageFile):
        return image, 1  # loading turns it
    if isinstance(image, PngImageFile):
        _read_late_metadata(image, file)
    return image, appearance.pending_orientation(image)


def _stored_size(image: TiffImageFile) -> Size:
    return Size(image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength])


def _read_late_metadata(image: PngImageFile, file: IO[bytes]) -> None:
    """Add to `info` the EXIF and XMP that follow the pixels, which Pillow reaches only by decoding."""
    assert image.png is not None
    file.seek(image.tile[0].offset - 8)
    with suppress(struct.error, SyntaxError, OSError):  # damage here is for decoding to judge
        while True:
            kind, start, length = image.png.read()
            if kind in (b"IEND", b"fcTL"):
                return
            if kind in (b"eXIf", b"tEXt", b"zTXt", b"iTXt"):
                image.png.call(kind, start, length)
            file.seek(start + length + 4)


def _rescale_colour_key(image: PngImageFile) -> None:
    """Pillow brings pixels to 8 bits, but not the transparent colour, except a grey one from 13.1 on."""
    assert image.png is not None
    if (key := image.info.get("transparency")) is None:
        return
    match image.png.im_rawmode:
        case "L;2" if key < 4:
            image.info["transparency"] = key * 85
        case "L;4" if key < 16:
            image.info["transparency"] = key * 17
        case "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in key)
