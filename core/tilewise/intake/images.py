"""From whatever a caller passes as an image to its size, its cache key and, later, its pixels."""

import base64
import binascii
import hashlib
import os
import re
import stat
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFile

from tilewise.contract.errors import InputError
from tilewise.contract.geometry import Size
from tilewise.intake import appearance, formats

type ImageInput = (
    Image.Image | str | os.PathLike[str] | bytes | bytearray | memoryview | NDArray[np.uint8] | torch.Tensor
)

_CHANNELS = (1, 3, 4)
_LONGEST_QUOTE = 255

# Pillow's images are not safe to load or read from two threads, and one may be in many requests.
_callers_images = threading.Lock()


@dataclass(frozen=True)
class ImageSource:
    """An image that is known but not yet decoded."""

    size: Size
    """Upright, as a viewer shows it."""

    digest: bytes
    """SHA-256 of everything that decides the decoded pixels."""

    _decode: Callable[[], Image.Image] = field(repr=False, compare=False)

    def decode(self) -> Image.Image:
        """A new RGB image of `size`, as a viewer shows it. Any thread may call this, any number of times."""
        with _as_input_error():
            image = self._decode()
        if image.size != self.size:
            raise InputError(
                f"the image is {image.width}x{image.height}, but its header says "
                f"{self.size.width}x{self.size.height}; save it again"
            )
        return image


# Many requests about one file in memory keep one copy of its bytes between them.
_in_memory = weakref.WeakValueDictionary[bytes, ImageSource]()


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def open_image(item: object) -> ImageSource:
    """Measure and hash any `ImageInput` without decoding a file, or raise `InputError`."""
    with _as_input_error():
        match item:
            case Image.Image():
                return _from_pil(item)
            case np.ndarray() | torch.Tensor():
                return _from_array(item)
            case bytes() | bytearray() | memoryview():
                formats.check_length(memoryview(item).nbytes)
                return _from_bytes(bytes(item))
            case str() if is_data_url(item):
                return _from_bytes(_read_data_url(item))
            case str() if item[:8].lower() == "file:///":
                return _from_path(url2pathname(urlsplit(item).path))
            case str() if re.match(r"[a-zA-Z]{2,16}://", item):
                raise InputError("an image URL is not fetched; pass the image's bytes, a path or a data URL")
            case str() | os.PathLike():
                return _from_path(os.fsdecode(item))
    raise InputError(
        f"an image cannot be of type {type(item).__name__}; "
        "pass a PIL image, a path, bytes, a data URL, or a uint8 array or tensor"
    )


@contextmanager
def _as_input_error(message: str = "the image is damaged or of an unsupported kind; save it again") -> Iterator[None]:
    """Pillow and its codecs answer damaged data with errors of nearly every class."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{message} ({str(error)[:_LONGEST_QUOTE] or type(error).__name__})") from error


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        with _as_input_error():
            yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error.__cause__


def _digest(kind: object, content: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(f"{kind!r}\n".encode())
    digest.update(content)
    return digest.digest()


def _check_unchanged(name: str, before: bytes, now: bytes) -> None:
    if now != before:
        raise InputError(f"{name} changed after it was submitted; leave it as it is until the request ends")


def _from_bytes(data: bytes) -> ImageSource:
    source = ImageSource(formats.measure(data), _digest("file", data), lambda: formats.decode(data))
    return _in_memory.setdefault(source.digest, source)


def _read_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma:
        raise InputError("the data URL has no comma; write it as data:image/png;base64,...")
    data = _unquoted(payload.encode())
    if not header.lower().rstrip().endswith(";base64"):
        return data
    # Encoders differ in alphabet, line breaks and padding.
    data = data.translate(bytes.maketrans(b"-_", b"+/"), delete=b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except binascii.Error as error:
        raise InputError(f"the data URL is not valid base64: {error}") from None


def _unquoted(data: bytes) -> bytes:
    """urllib's loop takes seconds and hundreds of megabytes for each million escapes."""
    if b"%" not in data:
        return data
    try:
        return data.replace(b"\\", b"\\\\").replace(b"%", b"\\x").decode("unicode_escape").encode("latin-1")
    except UnicodeDecodeError:
        raise InputError("the data URL has a % without two hex digits after it; write that sign as %25") from None


def _from_path(text: str) -> ImageSource:
    may_be_data = len(text) > _LONGEST_QUOTE or re.fullmatch(r"[A-Za-z0-9+/]{64,}=*", text)
    name = f"a path of {len(text):,} characters" if may_be_data else repr(text)

    def decode() -> Image.Image:
        with _naming(name):
            data = _read_file(path)
            _check_unchanged("the file", digest, _digest("file", data))
            return formats.decode(data)

    with _naming(name):
        path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 - pathlib's fails on a file named ~1.png
        data = _read_file(path)
        digest = _digest("file", data)
        return ImageSource(formats.measure(data), digest, decode)


def _read_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe, socket or device"
            raise InputError(f"this is {kind}; pass an image file's path or its bytes")
        formats.check_length(status.st_size)
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{error.strerror}; pass an image file's path or a data URL") from None


def _from_pil(item: Image.Image) -> ImageSource:
    formats.check_size(Size(*item.size))
    with _callers_images, _as_input_error("the PIL image is closed or damaged; pass it open, or load() it first"):
        data = _untouched_file(item)
        if data is None:
            item.load()
    if data is not None:
        return _from_bytes(data)

    def decode() -> Image.Image:
        copy = _copy_of(item)
        _check_unchanged("the PIL image", digest, _digest_pil(copy, orientation))
        return appearance.as_shown(copy, orientation)

    orientation = appearance.pending_orientation(item)
    if item.mode in ("P", "PA"):  # colours, not indices: converting or pickling such an image changes its palette
        item = _copy_of(item).convert("RGBA")
    digest = _digest_pil(item, orientation)
    return ImageSource(appearance.turned(Size(*item.size), orientation), digest, decode)


def _copy_of(item: Image.Image) -> Image.Image:
    with _callers_images:
        return item.copy()


def _untouched_file(item: Image.Image) -> bytes | None:
    """The file behind an image that is still as `Image.open` left it, and so need not be decoded yet."""
    # Pillow has no public way to ask whether pixels are loaded without loading them.
    if not isinstance(item, ImageFile.ImageFile) or item._im is not None or item.fp is None:
        return None
    position = item.fp.tell()
    try:
        item.fp.seek(0, os.SEEK_END)
        length = item.fp.tell()
        formats.check_length(length)
        item.fp.seek(0)
        data = item.fp.read(length)
    finally:
        item.fp.seek(position)
    return data if formats.opens_as(data, item) else None


def _digest_pil(image: Image.Image, orientation: int) -> bytes:
    looks = (image.mode, image.size, orientation, image.info.get("transparency"), image.info.get("icc_profile"))
    return _digest(looks, image.tobytes())


def _from_array(item: NDArray[np.generic] | torch.Tensor) -> ImageSource:
    def decode() -> Image.Image:
        copy = view.copy()
        _check_unchanged("the array", digest, _digest(copy.shape, copy.data))
        return appearance.as_shown(Image.fromarray(copy), orientation=1)

    view = _channels_last(item)
    pixels = np.ascontiguousarray(view)
    digest = _digest(pixels.shape, pixels.data)
    return ImageSource(Size(width=pixels.shape[1], height=pixels.shape[0]), digest, decode)


def _channels_last(item: NDArray[np.generic] | torch.Tensor) -> NDArray[np.uint8]:
    """A view as [height, width] or [height, width, 3 or 4]."""
    is_tensor = isinstance(item, torch.Tensor)
    if item.dtype != (torch.uint8 if is_tensor else np.uint8):
        raise InputError(f"an image array must be uint8, not {item.dtype}; scale it to 0..255 and convert it")
    pixels = item.numpy(force=True) if isinstance(item, torch.Tensor) else np.asarray(item)
    if pixels.ndim != 2:
        axes = (0, 2) if is_tensor else (2, 0)
        axis = next((axis for axis in axes if pixels.ndim == 3 and pixels.shape[axis] in _CHANNELS), None)
        if axis is None:
            layout = "[channels, height, width]" if is_tensor else "[height, width, channels]"
            raise InputError(
                f"an array of shape {list(pixels.shape)} is not one image; "
                f"pass [height, width], or {layout} with 1, 3 or 4 channels"
            )
        pixels = pixels.squeeze(axis) if pixels.shape[axis] == 1 else np.moveaxis(pixels, axis, 2)
    formats.check_size(Size(width=pixels.shape[1], height=pixels.shape[0]))
    return pixels
