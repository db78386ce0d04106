"""Where in an image each of its tiles comes from.

A plan does not say, so the family is given a picture whose pixels hold their own coordinates, and cuts it.
"""

from typing import Any

import numpy as np
from PIL import Image

from tilewise.contract.geometry import Size
from tilewise.contract.plan import ImagePlan
from tilewise.contract.processor import MultiModalProcessor

_INSIDE = 60  # a blue that no family pads with

Box = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the image's sides


def tile_boxes(processor: MultiModalProcessor[Any, Any], size: Size, plan: ImagePlan) -> list[Box | None]:
    """None for a tile that is all padding."""
    rows, columns = np.indices((256, 256), dtype=np.uint8)
    chart = Image.fromarray(np.dstack([columns, rows, np.full_like(rows, _INSIDE)]))
    chart = chart.resize(size, Image.Resampling.NEAREST)
    # A side of few pixels does not span all 256 values.
    low, high = np.array(chart.getextrema())[:2].T

    def box(tile: np.ndarray) -> Box | None:
        places = tile[tile[..., 2] == _INSIDE][:, :2].clip(low, high) - low
        if not len(places):
            return None
        left, top, right, bottom = (np.stack([places.min(axis=0), places.max(axis=0) + 1]) / (high - low + 1)).flat
        return left, top, right, bottom

    return [box(tile.numpy()) for tile in processor.tiles(chart, plan)]
