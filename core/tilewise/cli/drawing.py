"""Images with their tiles drawn over them."""

from collections.abc import Iterable, Sequence

from PIL import Image, ImageDraw, ImageFont

from tilewise.intake.tile_boxes import Box

_LONGEST, _SHORTEST = 1024, 64  # pixels a side, so that any image shows its outlines and numbers
_GAP, _LINE, _FONT_SIZE = 16, 3, 18
_CROP, _WHOLE = "#ffd400", "#00d0ff"


def draw_tiles(images: Iterable[tuple[Image.Image, Sequence[Box | None]]]) -> Image.Image:
    """Side by side. Tiles are numbered from 0, in the order of their plan."""
    panels = [_panel(image, boxes) for image, boxes in images]
    width, height = sum(panel.width + _GAP for panel in panels) - _GAP, max(panel.height for panel in panels)
    sheet, left = Image.new("RGB", (width, height), "white"), 0
    for panel in panels:
        sheet.paste(panel, (left, 0))
        left += panel.width + _GAP
    return sheet


def _panel(image: Image.Image, boxes: Sequence[Box | None]) -> Image.Image:
    """A tile that shows the whole image has its own colour and corner, since it lies over all the others."""
    width, height = (max(_SHORTEST, round(side * _LONGEST / max(image.size))) for side in image.size)
    panel = image.resize((width, height))
    pen, font = ImageDraw.Draw(panel), ImageFont.load_default(_FONT_SIZE)
    placed = [(number, box) for number, box in enumerate(boxes) if box]
    for number, box in sorted(placed, key=lambda item: _is_whole(item[1])):
        left, top, right, bottom = (share * (side - 1) for share, side in zip(box, panel.size * 2, strict=True))
        if _is_whole(box):
            color, corner, anchor = _WHOLE, (right - 2 * _LINE, bottom - 2 * _LINE), "rb"
        else:
            color, corner, anchor = _CROP, (left + 2 * _LINE, top + 2 * _LINE), "lt"
        pen.rectangle((left, top, right, bottom), outline=color, width=_LINE)
        pen.text(corner, str(number), color, font, anchor, stroke_width=2, stroke_fill="black")
    return panel


def _is_whole(box: Box) -> bool:
    left, top, right, bottom = box
    return (right - left) * (bottom - top) > 0.95  # resampling blurs the outermost pixels
