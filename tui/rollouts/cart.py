"""CartPole's cart and pole, in Braille dots."""

import math

import numpy as np
from PIL import Image, ImageDraw
from rich.text import Text

from tui.rollouts.picture import braille

_TRACK_END = 2.4
# An episode ends at 12°, which at this size would hardly show.
_ANGLE_SHOWN = 2.5


def draw_cart(observation: list[float], width: int, height: int) -> list[Text]:
    position, _, angle, _ = observation
    canvas = Image.new("1", (2 * width, 4 * height))
    pen, floor, half = ImageDraw.Draw(canvas), canvas.height - 1, max(2, canvas.width // 14)
    along = min(1.0, max(-1.0, position / _TRACK_END))
    middle, top = round((canvas.width - 1) / 2 + along * (canvas.width / 2 - half - 1)), floor - 3
    pen.line([(0, floor), (canvas.width, floor)], fill=1)
    pen.rectangle([(middle - half, top), (middle + half, floor - 2)], fill=1)
    lean = min(math.pi / 2, max(-math.pi / 2, _ANGLE_SHOWN * angle))
    pen.line([(middle, top), (middle + round(top * math.sin(lean)), top - round(top * math.cos(lean)))], fill=1)
    return braille(np.asarray(canvas))
