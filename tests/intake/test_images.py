import base64
import io
import os
import struct
import sys
import tracemalloc
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pillow_heif
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps, PngImagePlugin

from tilewise.contract.errors import InputError
from tilewise.intake import formats
from tilewise.intake.images import open_image

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF"]
WHITE, RED, BLUE = (255, 255, 255), (255, 0, 0), (0, 0, 255)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def picture(width=24, height=16, seed=0):
    return Image.fromarray(noise(height, width, 3, seed=seed))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    if format == "HEIF":
        pillow_heif.from_pillow(image).save(file, **options)
    else:
        image.save(file, format, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(width, height, depth=8, colour=0, row=b"", before=b"", interlaced=False):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced))
    return b"\x89PNG\r\n\x1a\n" + header + before + chunk(b"IDAT", zlib.compress(b"\0" + row)) + chunk(b"IEND", b"")


def shown(item):
    source = open_image(item)
    image = source.decode()
    assert (image.mode, image.size, image.info) == ("RGB", source.size, {})
    return np.asarray(image)


def top_row(item):
    return [tuple(pixel) for pixel in shown(item)[0].tolist()]


def greys(item):
    assert np.ptp(shown(item), axis=2).max() == 0
    return shown(item)[0, :, 0].tolist()


def strip(mode, *pixels):
    image = Image.new(mode, (len(pixels), 1))
    image.putdata(pixels)
    return image


class TestForms:
    @pytest.mark.parametrize("format", FORMATS)
    def test_every_form_of_a_file_gives_its_pixels_under_one_digest(self, format, tmp_path):
        data = saved(picture(), format)
        reader = pillow_heif.HeifImageFile if format == "HEIF" else Image.open
        path = tmp_path / "wrong suffix é.txt"
        path.write_bytes(data)
        url = "data:image/wrong;base64," + base64.b64encode(data).decode()
        expected = reader(io.BytesIO(data)).convert("RGB")
        with reader(path) as lazy:
            items = [data, bytearray(data), memoryview(data), path, str(path), url, lazy]
            assert len({open_image(item).digest for item in items}) == 1
            assert all(np.array_equal(shown(item), expected) for item in items)

    def test_a_data_url_may_be_wrapped_unpadded_url_safe_or_percent_encoded(self):
        data = saved(picture(), "BMP") + b"\0"
        plain = base64.b64encode(data).decode()
        assert plain.endswith("=")
        payloads = [base64.encodebytes(data).decode(), plain.rstrip("="), base64.urlsafe_b64encode(data).decode()]
        urls = [f"DATA:;BASE64,{payload}" for payload in [*payloads, quote(plain)]] + [f"data:,{quote(data)}"]
        assert {open_image(url).digest for url in urls} == {open_image(data).digest}

    def test_a_relative_path_outlives_a_change_of_directory(self, tmp_path, monkeypatch):
        picture().save(tmp_path / "~1.png")
        monkeypatch.chdir(tmp_path)
        source = open_image("~1.png")
        monkeypatch.chdir(tmp_path.parent)
        assert np.array_equal(source.decode(), picture())

    @pytest.mark.parametrize("size", [(1, 1), (1, 100_000), (100_000, 1)])
    def test_extreme_shapes_are_served(self, size):
        assert np.array_equal(shown(saved(picture(*size))), picture(*size))

    @pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
    def test_an_animation_gives_its_first_frame_and_a_pil_image_its_current_one(self, format):
        first, second = (Image.new("RGB", (8, 8), colour) for colour in (RED, BLUE))
        data = saved(first, format, save_all=True, append_images=[second], lossless=True)
        image = opened(data)
        image.seek(1)
        assert top_row(data)[0] == pytest.approx(RED, abs=2)
        assert top_row(image)[0] == pytest.approx(BLUE, abs=2)
        assert open_image(image).digest != open_image(data).digest
        assert image.tell() == 1

    @pytest.mark.parametrize("size", [(1, 1), (3, 3), (1, 7), (7, 1), (3, 4), (4, 3), (6, 5)])
    @pytest.mark.parametrize("channels", [1, 3, 4])
    def test_arrays_are_channels_last_and_tensors_channels_first_whatever_the_sizes(self, size, channels):
        array = noise(*size, channels)
        expected = shown(Image.fromarray(array[..., 0] if channels == 1 else array))
        assert np.array_equal(shown(array), expected)
        assert np.array_equal(shown(torch.from_numpy(array).permute(2, 0, 1)), expected)

    def test_the_other_layout_is_taken_where_the_declared_one_is_impossible(self):
        array = noise(6, 5, 3)
        assert np.array_equal(shown(array.transpose(2, 0, 1)), array)
        assert np.array_equal(shown(torch.from_numpy(array)), array)

    def test_a_strided_grey_array_is_read_as_it_is_indexed(self):
        array = noise(6, 8)[::-1, ::2].T
        assert np.array_equal(shown(array)[..., 1], array)


class TestOrientation:
    @pytest.mark.parametrize("orientation", range(1, 9))
    @pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
    def test_an_image_is_turned_exactly_once_in_every_form(self, format, orientation, tmp_path):
        path = tmp_path / "image"
        path.write_bytes(data := saved(picture(), format, exif=exif(orientation)))
        expected = ImageOps.exif_transpose(opened(data)).convert("RGB")
        assert expected.size == ((16, 24) if orientation > 4 else (24, 16))
        loaded = opened(data)
        loaded.load()
        forms = [path, data, opened(data), loaded, opened(data).convert("RGB"), ImageOps.exif_transpose(opened(data))]
        for item in [*forms, open_image(data).decode()]:
            assert np.array_equal(shown(item), expected)

    def test_a_heic_photograph_is_turned_once(self):
        image = Image.new("RGB", (128, 64), BLUE)
        image.paste(RED, (0, 0, 64, 64))
        pixels = shown(saved(image, "HEIF", exif=exif(6).tobytes()))
        assert pixels.shape == (128, 64, 3)
        assert tuple(pixels[5, 5]) == pytest.approx(RED, abs=8)

    @pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
    def test_a_grey_tiff_is_turned_once(self, compression, tmp_path):
        image = picture().convert("L")
        image.save(tmp_path / "scan.tif", exif=exif(6), compression=compression)
        assert np.array_equal(shown(tmp_path / "scan.tif")[..., 0], np.rot90(image, -1))

    def test_exif_after_a_pngs_pixels_counts(self):
        data = saved(picture())
        late = data[:-12] + chunk(b"eXIf", exif(6).tobytes()[6:]) + data[-12:]
        for item in (late, opened(late), opened(late).copy()):
            assert np.array_equal(shown(item), np.rot90(picture(), -1))

    def test_an_orientation_in_xmp_counts(self):
        xmp = '<x tiff:Orientation="6"/>'
        text = PngImagePlugin.PngInfo()
        text.add_itxt("XML:com.adobe.xmp", xmp)
        for data in (saved(picture(), pnginfo=text), saved(picture(), "TIFF", tiffinfo={700: xmp.encode()})):
            assert np.array_equal(shown(data), np.rot90(picture(), -1))

    def test_a_photograph_turned_by_hand_is_not_turned_again(self):
        tags = exif(6)
        tags[ExifTags.IFD.Exif] = {ExifTags.Base.ExifImageWidth: 24, ExifTags.Base.ExifImageHeight: 16}
        data = saved(picture(), "JPEG", exif=tags)
        assert np.array_equal(shown(opened(data).rotate(-90, expand=True)), shown(data))
        assert open_image(opened(data).resize((12, 8))).size == (8, 12)

    def test_removing_the_exif_of_an_opened_image_leaves_it_unturned(self):
        image = opened(saved(picture(), "JPEG", exif=exif(6)))
        del image.info["exif"]
        assert shown(image).shape == (16, 24, 3)

    @pytest.mark.parametrize("tags", [b"Exif\0\0nonsense", exif(0), exif(9)])
    def test_meaningless_exif_is_ignored(self, tags):
        assert np.array_equal(shown(saved(picture(), exif=tags)), picture())


class TestColour:
    @pytest.mark.parametrize(
        "image",
        [
            strip("RGBA", (9, 99, 199, 0), (0, 0, 0, 128), (100, 100, 100, 255)),
            strip("LA", (9, 0), (0, 128), (100, 255)),
        ],
    )
    def test_transparency_is_laid_on_white(self, image):
        for item in (image, saved(image), saved(image, "TIFF")):
            assert greys(item) == [255, 127, 100]

    @pytest.mark.parametrize("mode", ["RGBA", "LA"])
    def test_premultiplied_alpha_is_not_applied_twice(self, mode):
        image = strip("LA", (200, 128)).convert(mode).convert(mode.replace("A", "a"))
        assert greys(image) == pytest.approx([227], abs=1)

    def test_every_kind_of_palette_transparency_is_laid_on_white(self):
        image = strip("P", 0, 1)
        image.putpalette([*RED, *BLUE])
        with_alpha = strip("P", 0, 1)
        with_alpha.putpalette([*RED, 0, *BLUE, 255], "RGBA")
        banded = strip("PA", (0, 0), (1, 255))
        banded.putpalette([*RED, *BLUE])
        for item in (saved(image, transparency=0), saved(image, "GIF", transparency=0), with_alpha, banded):
            assert top_row(item) == [WHITE, BLUE]
        assert top_row(saved(image, transparency=b"\x80\xff")) == [(255, 127, 127), BLUE]

    @pytest.mark.parametrize(
        ("depth", "colour", "row", "key", "expected"),
        [
            (1, 0, [0b0100_0000], [0], [255, 255]),
            (2, 0, [0b0110_0000], [1], [255, 170]),
            (4, 0, [0x12], [1], [255, 34]),
            (8, 0, [7, 8], [7], [255, 8]),
            (16, 0, [7, 1, 7, 2], [0x0701], [255, 7]),
            (8, 2, [7] * 3 + [8] * 3, [7] * 3, [255, 8]),
            (16, 2, [7, 8] * 3 + [8, 8] * 3, [0x0708] * 3, [255, 8]),
        ],
    )
    def test_a_pngs_transparent_colour_is_white_at_every_depth(self, depth, colour, row, key, expected):
        transparent = chunk(b"tRNS", struct.pack(f">{len(key)}H", *key))
        assert greys(png(2, 1, depth, colour, bytes(row), transparent)) == expected

    @pytest.mark.parametrize("interlaced", [False, True])
    def test_every_level_of_a_png_can_be_the_transparent_one(self, interlaced):
        levels = [(depth, 0, [key << 8 - depth], [key]) for depth in (2, 4) for key in range(2**depth)]
        for depth, colour, row, key in [*levels, (16, 2, [7, 8] * 3, [0x0708] * 3)]:
            transparent = chunk(b"tRNS", struct.pack(f">{len(key)}H", *key))
            assert greys(png(1, 1, depth, colour, bytes(row), transparent, interlaced)) == [255]

    @pytest.mark.parametrize(
        ("values", "dtype"),
        [
            ([0, 51 * 257, 65535], "<u2"),
            ([0, 51 * 257, 65535], ">u2"),
            ([0, 51, 255], "i4"),
            ([0, 51 * 257, 65535], "i4"),
            ([-1000, -200, 3000], "i4"),
            ([0, 200_000, 1_000_000], "i4"),
            ([0, 0.2, 1], "f4"),
            ([-0.05, 0.2, 1.05], "f4"),
            ([0, 51, 255], "f4"),
            ([np.nan, 0.2, np.inf], "f4"),
        ],
    )
    def test_deep_samples_are_scaled_and_not_clipped(self, values, dtype):
        image = Image.fromarray(np.array([values], dtype))
        assert greys(image) == greys(saved(image, "TIFF")) == [0, 51, 255]

    @pytest.mark.parametrize("mode", ["1", "L", "P", "RGBX", "CMYK", "YCbCr", "HSV", "LAB"])
    def test_every_other_mode_becomes_rgb(self, mode):
        image = picture().convert(mode)
        assert np.array_equal(shown(image), image.convert("RGB"))

    def test_a_cmyk_jpeg_is_not_inverted(self):
        data = saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")
        assert top_row(data)[0] == pytest.approx(RED, abs=2)

    @pytest.fixture
    def srgb(self):
        return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()

    @pytest.fixture
    def swapped(self, srgb):
        """Named sRGB, but with the red and blue primaries exchanged."""
        return srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")

    @pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
    @pytest.mark.parametrize("format", ["PNG", "TIFF"])
    def test_a_profile_is_converted_to_srgb(self, mode, format, swapped):
        data = saved(strip("RGB", RED).convert(mode), format, icc_profile=swapped)
        assert top_row(data) == top_row(opened(data).copy()) == [BLUE]

    def test_a_grey_profile_is_converted_to_srgb(self, srgb):
        curve = b"curv" + bytes(8)  # no points: linear light
        table = struct.pack(">I4sII", 1, b"kTRC", 144, len(curve))
        linear = struct.pack(">I", 156) + srgb[4:16] + b"GRAY" + srgb[20:128] + table + curve
        assert greys(saved(strip("L", 0, 1, 55, 255), icc_profile=linear)) == pytest.approx([0, 13, 128, 255], abs=1)

    def test_a_cmyk_profile_is_converted_to_srgb(self, srgb):
        ramp, identity = bytes(range(256)), (np.eye(3) * 65536).astype(">i4").tobytes()
        inks = bytes([137, 128, 128, 0, 128, 128]) * 2**3  # mid grey without black ink, black with it
        lut = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + inks + ramp * 3
        table = struct.pack(">I4sII", 1, b"A2B0", 144, len(lut))
        header = struct.pack(">I4xI", 144 + len(lut), 0x0210_0000) + b"prtrCMYKLab " + srgb[24:128]
        data = saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", icc_profile=header + table + lut)
        assert top_row(data)[0] == pytest.approx((128, 128, 128), abs=2)

    @pytest.mark.parametrize("format", ["JPEG", "PNG"])
    def test_an_srgb_or_damaged_profile_changes_no_pixel(self, format, srgb):
        for profile in (srgb, srgb[:200], b"nonsense"):
            data = saved(picture(), format, icc_profile=profile)
            assert np.array_equal(shown(data), opened(data).convert("RGB"))

    def test_a_profile_left_over_from_another_mode_is_ignored(self, swapped):
        image = opened(saved(picture(), icc_profile=swapped)).convert("L")
        assert np.array_equal(shown(image)[..., 0], image)


class TestIdentity:
    def test_images_that_look_different_have_different_digests(self):
        def variant(mode="L", size=(4, 3), palette=None, **info):
            image = Image.frombytes(mode, size, bytes(range(12)))
            image.info = info
            if palette:
                image.putpalette(palette)
            return image

        items = [
            variant(),
            variant(size=(3, 4)),
            variant("RGBA", (3, 1)),
            variant("CMYK", (3, 1)),
            variant("P", palette=RED),
            variant("P", palette=BLUE),
            variant("P", palette=BLUE, transparency=0),
            variant(transparency=0),
            variant(exif=exif(3).tobytes()),
            variant(icc_profile=b"profile"),
            np.zeros((4, 3), np.uint8),
            np.zeros((3, 4), np.uint8),
            np.zeros((2, 2, 3), np.uint8),
        ]
        assert len({open_image(item).digest for item in items}) == len(items)

    def test_what_changes_after_it_was_hashed_is_refused(self, tmp_path):
        path, image, array, tensor = tmp_path / "a.bmp", picture(), noise(5, 5), torch.zeros(5, 5, dtype=torch.uint8)
        picture().save(path)
        before = path.stat()
        sources = [open_image(item) for item in (path, image, array, tensor)]
        picture(seed=1).save(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        image.putpixel((0, 0), RED)
        array += 1
        tensor += 1
        for source in sources:
            with pytest.raises(InputError, match="changed after it was submitted"):
                source.decode()

    def test_a_buffer_or_an_unloaded_image_is_free_once_it_is_opened(self, tmp_path):
        buffer = bytearray(saved(picture()))
        picture().save(tmp_path / "a.bmp")
        with Image.open(tmp_path / "a.bmp") as image:
            sources = [open_image(buffer), open_image(image)]
        buffer.clear()
        assert all(np.array_equal(source.decode(), picture()) for source in sources)

    def test_converting_a_submitted_palette_image_does_not_count_as_a_change(self):
        image = opened(saved(picture().convert("P"), transparency=3)).copy()
        source, expected = open_image(image), shown(image.copy())
        image.convert("RGBA")
        assert np.array_equal(source.decode(), expected)

    def test_a_decoded_image_shares_nothing_with_the_callers_or_the_next(self):
        image = picture()
        image.info["note"] = "mine"
        for item in (image, np.array(image), saved(image)):
            source = open_image(item)
            source.decode().paste(RED, (0, 0, 24, 16))
            assert np.array_equal(source.decode(), picture())
        assert image.info == {"note": "mine"}

    @pytest.mark.parametrize(
        "edit", [lambda i: i.thumbnail((8, 8)), lambda i: i.draft("L", (6, 4)), lambda i: i.putpixel((0, 0), RED)]
    )
    def test_an_opened_image_is_served_as_the_caller_left_it(self, edit):
        image, twin = (opened(saved(picture(), "JPEG")) for _ in range(2))
        edit(image)
        edit(twin)
        assert np.array_equal(shown(image), twin.convert("RGB"))

    @pytest.mark.parametrize("draft", [False, True])
    def test_many_threads_may_share_one_opened_image(self, draft, tmp_path):
        picture(400, 300).save(tmp_path / "a.jpg")
        with Image.open(tmp_path / "a.jpg") as image, ThreadPoolExecutor(8) as pool:
            if draft:
                image.draft("RGB", (200, 150))
            results = list(pool.map(shown, [image] * 32))
            assert all(np.array_equal(result, image) for result in results)


class TestCost:
    @pytest.mark.parametrize("format", FORMATS[:-1])
    def test_opening_decodes_nothing(self, format, monkeypatch):
        files = [saved(picture(), format), saved(picture(), format, exif=exif(6))]
        images = [opened(data) for data in files]
        positions = [image.fp.tell() for image in images]
        monkeypatch.setattr(type(images[0]), "load", lambda self: pytest.fail("decoded"))
        assert [open_image(item).size.area for item in files + images] == [24 * 16] * 4
        assert [image.fp.tell() for image in images] == positions

    def test_a_batch_holds_neither_descriptors_nor_copies_of_its_files(self, tmp_path):
        picture(300, 300).save(path := tmp_path / "a.bmp")
        lazy = opened(path.read_bytes())
        descriptors = psutil.Process().num_fds()
        tracemalloc.start()
        try:
            sources = [open_image(item) for item in [path, lazy] * 50]
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert held < 3 * path.stat().st_size
        assert psutil.Process().num_fds() <= descriptors
        assert len(set(sources)) == 1


class TestBadInput:
    @pytest.mark.parametrize(
        ("item", "cause"),
        [
            (None, "type NoneType"),
            ([b""], "type list"),
            (b"", "empty"),
            (b"BMW makes cars, and this is text.", "not an image"),
            (saved(picture(), "PPM"), "JPEG, PNG, WebP"),
            (saved(picture())[:20], "damaged"),
            ("missing.png", "'missing.png': No such file"),
            ("a\0.png", "null"),
            ("https://images.invalid/a.png", "not fetched; pass the image's bytes"),
            ("data:image/png;base64", "no comma"),
            ("data:,%%", "% without two hex digits"),
            ("data:image/png;base64,a!b?", "not valid base64"),
            (Image.new("RGB", (0, 5)), "0x5; it needs at least one pixel"),
            (np.zeros((0, 5, 3), np.uint8), "5x0; it needs at least one pixel"),
            (np.zeros((5, 5, 3)), "uint8, not float64"),
            (torch.zeros(3, 5, 5, dtype=torch.bfloat16), "uint8, not torch.bfloat16"),
            (np.zeros((5, 5, 2), np.uint8), r"\[5, 5, 2\] is not one image"),
            (torch.zeros(1, 3, 5, 5, dtype=torch.uint8), r"\[channels, height, width\]"),
            (png(20_000, 20_000), "20000x20000, but the limit is 200,000,000"),
            (png(1, 100_000_000), "1,000,000 a side"),
        ],
        ids=lambda value: value if isinstance(value, str) and value.isprintable() else type(value).__name__,
    )
    def test_the_error_names_the_cause(self, item, cause):
        with pytest.raises(InputError, match=cause):
            open_image(item)

    def test_only_regular_files_within_the_limit_are_read(self, tmp_path):
        os.mkfifo(tmp_path / "fifo")
        with (tmp_path / "sparse").open("wb") as file:
            file.truncate(formats.MAX_FILE_BYTES + 1)
        for name, cause in [("", "directory"), ("fifo", "pipe"), ("sparse", "limit is 1,073,741,824")]:
            with pytest.raises(InputError, match=cause):
                open_image(tmp_path / name)

    @pytest.mark.parametrize("size", [(1, 1), (100, 100)])
    def test_an_error_never_quotes_image_data(self, size):
        text = base64.b64encode(saved(picture(*size))).decode()
        for item in (text, f"data:;base64,{text}!", f"data:{text}"):
            with pytest.raises(InputError) as caught:
                open_image(item)
            assert text[:12] not in str(caught.value)

    def test_a_closed_pil_image_is_refused(self, tmp_path):
        picture().save(tmp_path / "a.jpg")
        with Image.open(tmp_path / "a.jpg") as never_loaded:
            closed = picture()
        closed.close()
        for image in (never_loaded, closed):
            with pytest.raises(InputError, match="closed"):
                open_image(image)

    def test_heic_without_its_extra_names_the_extra(self, monkeypatch):
        data = saved(picture(), "HEIF")
        monkeypatch.setitem(sys.modules, "pillow_heif", None)
        with pytest.raises(InputError, match=r"pip install '\.\[heic\]'"):
            open_image(data)

    @pytest.mark.parametrize("host_tolerates", [False, True])
    @pytest.mark.parametrize("format", FORMATS)
    def test_a_truncated_file_is_refused_whatever_the_host_has_set(self, format, host_tolerates, monkeypatch):
        data = saved(picture(96, 96), format)
        expected = shown(data)
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", host_tolerates)
        assert np.array_equal(shown(data), expected)
        for tenths in (5, 9):
            with pytest.raises(InputError, match="damaged"):
                open_image(data[: len(data) * tenths // 10]).decode()

    @pytest.mark.parametrize("size", [(8000, 6000), (12000, 9000), (16320, 12240)])
    def test_large_photographs_open_without_a_warning(self, size):
        with warnings.catch_warnings(action="error"):
            assert open_image(png(*size)).size == size

    @pytest.mark.parametrize("format", FORMATS)
    @pytest.mark.parametrize("limit", [None, 10])
    def test_the_hosts_pixel_limit_is_neither_obeyed_nor_changed(self, format, limit, monkeypatch):
        data = saved(picture(), format)
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
        assert shown(data).shape == (16, 24, 3)
        with pytest.raises(InputError, match="limit"):
            open_image(png(20_000, 20_000))
        assert limit == Image.MAX_IMAGE_PIXELS
        if limit:
            with pytest.raises(Image.DecompressionBombError):
                Image.open(io.BytesIO(saved(picture(), "PNG")))

    @pytest.mark.filterwarnings("ignore")
    @pytest.mark.parametrize("format", FORMATS)
    def test_a_corrupted_file_gives_its_stated_size_or_an_input_error(self, format):
        data = saved(picture(), format, exif=exif(6).tobytes())

        @settings(max_examples=40, derandomize=True, deadline=None, database=None)
        @given(st.dictionaries(st.integers(0, len(data) - 1), st.integers(0, 255), max_size=4))
        def check(edits):
            try:
                source = open_image(bytes(edits.get(index, byte) for index, byte in enumerate(data)))
                if source.size.area > 1_000_000:
                    return
                image = source.decode()
            except InputError:
                return
            assert (image.mode, image.size) == ("RGB", source.size)

        check()
