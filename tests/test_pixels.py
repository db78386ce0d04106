import numpy as np
import pytest

from tilewise import testing
from tilewise.contract import Size
from tilewise.layers import cut_tiles


@pytest.mark.parametrize("size", [(8, 6), (9, 7), (1, 1)])
@pytest.mark.parametrize("given", [lambda image: image, np.array], ids=["image", "array"])
def test_tiles_are_pillows_crops_row_by_row_even_beyond_the_edge(size, given):
    image = testing.picture(size)
    crops = [image.crop((x, y, x + 4, y + 3)) for y in range(0, size[1], 3) for x in range(0, size[0], 4)]
    assert np.array_equal(cut_tiles(given(image), Size(4, 3)), crops)
