import numpy as np
import pytest
from PIL import Image
from transformers.models.llava.image_processing_pil_llava import LlavaImageProcessorPil

from tilewise.layers import cropping, padding

SIDE, BICUBIC, MEAN = 336, Image.Resampling.BICUBIC, (122, 116, 104)
REFERENCE = LlavaImageProcessorPil(size={"shortest_edge": SIDE}, crop_size=SIDE, do_rescale=False, do_normalize=False)


def both_ways(*sizes):
    return pytest.mark.parametrize("size", [*sizes, *(size[::-1] for size in sizes)], ids=str)


def noise(size):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8))


def difference(ours, image, **settings):
    theirs = REFERENCE(image, **settings).pixel_values[0].transpose(1, 2, 0)
    return np.abs(np.asarray(ours, dtype=int) - theirs)


@both_ways((1, 2), (335, 336), (336, 337), (161, 184), (700, 841), (3, 301), (340, 4000))
def test_a_centre_crop_has_the_pixels_of_transformers(size):
    image = noise(size)
    assert not difference(cropping.center_crop(image, SIDE, BICUBIC), image).any()


@both_ways((1, 2), (335, 336), (336, 337), (161, 184), (700, 841), (3, 301), (340, 2500))
def test_a_padded_square_has_the_pixels_of_transformers(size):
    image = noise(size)
    assert not difference(padding.pad_to_square(image, SIDE, BICUBIC, MEAN), image, do_pad=True).any()


@both_ways((1, 40), (7, 300), (101, 2000))
def test_enlarging_only_the_middle_differs_by_rounding_alone(size, monkeypatch):
    monkeypatch.setattr(cropping, "_LARGEST_ENLARGEMENT", 0)
    image = noise(size)
    levels = difference(cropping.center_crop(image, SIDE, BICUBIC), image)
    assert levels.max() <= 1
    assert levels.mean() < 0.01


@pytest.mark.parametrize("size", [(1, 1500), (200, 1500)])
def test_padding_the_columns_first_differs_by_rounding_alone(size, monkeypatch):
    monkeypatch.setattr(padding, "_LONGEST_EXACT_PADDING", 0)
    image = noise(size)
    assert difference(padding.pad_to_square(image, SIDE, BICUBIC, MEAN), image, do_pad=True).max() <= 1
