"""Draws boxes and their captions, at a size that suits the picture."""

import colorsys
import math
from collections.abc import Sequence

from PIL import Image, ImageDraw

from inferlane_cli.output.detections import Detection
from inferlane_cli.output.drawing.fonts import font_for
from inferlane_schemas.errors import printable

Edges = tuple[int, int, int, int]

# Steps of this share of the colour wheel keep neighbouring numbers far apart.
_GOLDEN_RATIO = 0.618034
_UNTRACKED = (190, 190, 190)
# Text is 24 pixels high at 1280x720, and 12 when that picture is shown at half its width.
_TEXT_SHARE = 1 / 40
_SMALLEST_TEXT = 11
_LONGEST_NAME = 32


def colour_of(detection: Detection) -> tuple[int, int, int]:
    """By track if there is a tracker, and else by class. Every colour is light enough for black text."""
    if detection.id is None:
        return _UNTRACKED
    number = detection.index if detection.track is None else detection.track
    rgb = colorsys.hls_to_rgb((0.3 + number * _GOLDEN_RATIO) % 1, 0.68, 1)
    red, green, blue = (round(255 * share) for share in rgb)
    return red, green, blue


def draw_boxes(picture: Image.Image, detections: Sequence[Detection], scale: float = 1) -> None:
    """`scale` is the picture's size over that of the frame in which the boxes were found."""
    pen = ImageDraw.Draw(picture)
    size = max(_SMALLEST_TEXT, round(math.sqrt(picture.width * picture.height) * _TEXT_SHARE))
    visible = [(each, edges) for each in detections if (edges := _edges(each, scale, picture))]
    visible.sort(key=lambda pair: -pair[0].score)
    for detection, edges in reversed(visible):
        pen.rectangle(edges, outline=colour_of(detection), width=round(size / 7))
    # The best detection has the first choice of a place for its caption, and is drawn on top.
    taken: list[Edges] = []
    captions = []
    margin = size // 5
    for detection, edges in visible:
        name = _name(detection, size)
        track = "" if detection.track is None else f" #{detection.track}"
        text = f"{name}{track} {detection.score:.2f}"
        font = font_for(name + "#.0123456789", size)
        width = math.ceil(pen.textlength(text, font)) + 2 * margin
        taken.append(_place(edges, width, size + 2 * margin, picture, taken))
        captions.append((taken[-1], text, font, colour_of(detection)))
    for (left, top, right, bottom), text, font, colour in reversed(captions):
        pen.rectangle((left, top, right - 1, bottom - 1), colour)
        pen.text((left + margin, (top + bottom) // 2), text, "black", font, anchor="lm")


def _name(detection: Detection, size: int) -> str:
    """The class's number stands in for a name that no installed font can show."""
    name = printable(detection.label or "")
    if len(name) > _LONGEST_NAME:
        name = name[: _LONGEST_NAME - 3] + "..."
    return name if name and font_for(name + "#.0123456789", size) else f"class {detection.index}"


def _edges(detection: Detection, scale: float, picture: Image.Image) -> Edges | None:
    """The box's first and last pixels. A pipeline's own function may give a box that cannot be drawn."""
    if not all(map(math.isfinite, detection.box)):
        return None
    left, top, right, bottom = (edge * scale for edge in detection.box)
    left, top = math.floor(max(left, 0)), math.floor(max(top, 0))
    right, bottom = math.ceil(min(right, picture.width)) - 1, math.ceil(min(bottom, picture.height)) - 1
    return (left, top, right, bottom) if left <= right and top <= bottom else None


def _place(box: Edges, width: int, height: int, picture: Image.Image, taken: Sequence[Edges]) -> Edges:
    """Above the box, inside it or below it: the first place in the picture that hides no other caption."""
    left = max(min(box[0], picture.width - width), 0)
    tops = (box[1] - height, box[1], box[3] + 1, box[3] + 1 - height, box[1] - 2 * height, box[1] + height)
    inside = [top for top in tops if 0 <= top <= picture.height - height] or [0]
    places = [(left, top, left + width, top + height) for top in inside]
    return next((place for place in places if not any(_overlap(place, other) for other in taken)), places[0])


def _overlap(a: Edges, b: Edges) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
