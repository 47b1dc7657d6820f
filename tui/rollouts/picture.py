"""Draws an image in characters, so that it needs nothing of the terminal or of SSH.

Writing is drawn in Braille, whose eight dots a cell are the finest that every terminal has. Photographs are
drawn in coloured half blocks.
"""

import math
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageOps
from rich.color import Color
from rich.style import Style
from rich.text import Text

_BRAILLE_BLANK = 0x2800
_DOT_VALUES = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])
# Writing leaves at least this share of the image within a few greys of its paper.
_PAPER_SHARE, _PAPER_GREYS = 0.6, 24
_FAINTEST_STROKE = 5
_MOST_STRIPS, _GAP_DOTS = 6, 2
# Breaking a line of writing makes it harder to follow, so it must make it this much larger.
_GAIN_PER_STRIP = 1.3


@lru_cache(maxsize=32)
def draw_picture(path: Path, width: int, height: int, in_colour: bool) -> tuple[Text, ...]:
    """Lines that fit in `width` × `height` cells."""
    try:
        with Image.open(path, formats=("PNG", "JPEG")) as stored:
            image = stored.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return (Text("(the image's copy is missing)"[:width], "dim italic"),)
    if (ink := _ink(image)) is not None:
        return tuple(_writing(ink, width, height))
    if in_colour:
        return tuple(_half_blocks(_fitted(image, width, 2 * height)))
    dithered = ImageOps.autocontrast(_fitted(image, 2 * width, 4 * height).convert("L")).convert("1")
    return tuple(braille(np.asarray(dithered)))


def _ink(image: Image.Image) -> Image.Image | None:
    """How far each pixel is from the paper, with the margins cut off. None if the image is not writing."""
    greys = np.asarray(image.convert("L"), np.float32)
    distance = np.abs(greys - np.median(greys))
    if (distance <= _PAPER_GREYS).mean() < _PAPER_SHARE or distance.max() <= _PAPER_GREYS:
        return None
    distance[distance <= _PAPER_GREYS] = 0  # The paper's grain.
    ink = Image.fromarray((255 * distance / distance.max()).astype(np.uint8))
    return ink.crop(ink.point(lambda value: value > 64).getbbox())


def _writing(ink: Image.Image, width: int, height: int) -> list[Text]:
    """A line too long to read at this width is broken into strips, as text would be."""

    def scale(strips: int) -> float:
        gap = _GAP_DOTS if strips > 1 else 0
        across = 2 * width * (1 + 0.8 * (strips - 1))  # A break may come up to a fifth early.
        return min(1.0, across / ink.width, (4 * (height // strips) - gap) / ink.height)

    strips = max(range(1, _MOST_STRIPS + 1), key=lambda count: scale(count) / _GAIN_PER_STRIP ** math.log2(count))
    dots = _dots(ink.resize(_scaled(ink, scale(strips)), Image.Resampling.HAMMING))
    lines: list[Text] = []
    while dots.shape[1] > 2 * width:
        earliest = math.ceil(1.6 * width)
        cut = 2 * width - int(dots[:, earliest : 2 * width + 1].sum(axis=0)[::-1].argmin())
        lines += braille(np.pad(dots[:, :cut], [(0, _GAP_DOTS), (0, 0)]))
        dots = dots[:, cut:]
    return lines + braille(dots)


def _dots(ink: Image.Image) -> NDArray[np.bool_]:
    """Shrinking makes a thin stroke faint, so each dot is judged against the darkest beside it."""
    strength, nearby = np.asarray(ink, np.float32), np.asarray(ink.filter(ImageFilter.MaxFilter(3)), np.float32)
    dots: NDArray[np.bool_] = (strength >= 0.42 * nearby) & (strength >= _FAINTEST_STROKE)
    return dots


def braille(dots: NDArray[np.bool_]) -> list[Text]:
    padded = np.pad(dots, [(0, -dots.shape[0] % 4), (0, -dots.shape[1] % 2)])
    cells = padded.reshape(len(padded) // 4, 4, -1, 2).transpose(0, 2, 1, 3)
    values = (cells * _DOT_VALUES).sum(axis=(2, 3))
    return [Text("".join(chr(_BRAILLE_BLANK + value) if value else " " for value in row)) for row in values]


def _half_blocks(image: Image.Image) -> list[Text]:
    rows = [[Color.from_rgb(*pixel) for pixel in row] for row in np.asarray(image).tolist()]
    lines = []
    for upper, lower in zip(rows[::2], [*rows[1::2], rows[-1]], strict=False):
        cells = (("▀", Style(color=top, bgcolor=bottom)) for top, bottom in zip(upper, lower, strict=True))
        lines.append(Text.assemble(*cells))
    return lines


def _fitted(image: Image.Image, width: int, height: int) -> Image.Image:
    return image.resize(_scaled(image, min(width / image.width, height / image.height)), Image.Resampling.HAMMING)


def _scaled(image: Image.Image, scale: float) -> tuple[int, int]:
    return max(1, int(image.width * scale)), max(1, int(image.height * scale))
