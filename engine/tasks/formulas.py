"""The formulas task: LaTeX in three buckets of difficulty, drawn here by matplotlib's mathtext.

Stored sessions name these rows, so the templates and the way they are filled must never change.
"""

import hashlib
import re
from functools import partial
from itertools import count, cycle

import numpy as np
from PIL import Image

from engine.data.formats.text_formats import Row
from engine.data.images import ImageSource

ROWS_PER_BUCKET = {"test": 20, "train": 200}
# `@v` is a letter, `@g` a Greek one, `@n` a digit, `@o` an operator and `@f` a function.
_TEMPLATES = {
    "flat": (
        *("@v=@n@v@o@n", "@n@v@o@n@v=@v", "@v(@v)=@n@v@o@g"),
        *("(@v@o@n)(@v@o@n)", "@v=@f(@n@v)", "@f(@v)@o@f(@v)=@n"),
    ),
    "scripts": (
        *("@v^{@n}@o@v^{@n}=@n", "@v_{@n}=@v^{@n}@o@n", "@g_{@v}@o@v_{@n}"),
        *("@v^{@n}=@f(@v_{@n})", r"\sqrt{@v}@o@v^{@n}", "@v_{@n}^{@n}@o@g"),
    ),
    "nested": (
        *(r"\frac{@v@o@n}{@v@o@n}", r"@v=\frac{@v^{@n}}{@n}@o@v", r"@v=\sum_{i=1}^{n}@v_{i}^{@n}"),
        *(r"@v=\int_{0}^{@n}@v^{@n}dx", r"@v@o\sqrt{\frac{@v}{@n}}", r"\frac{@f(@v)}{@n}@o\frac{@n}{@v}"),
    ),
}
_CHOICES = {
    "v": "abcfhkmnprtxy",
    "g": (r"\alpha", r"\beta", r"\lambda", r"\mu", r"\pi", r"\theta"),
    "n": "23456789",
    "o": "+-",
    "f": (r"\sin", r"\cos", r"\log"),
}
_DOTS_PER_INCH = 170
_CARD = (512, 512)  # A square, so that no processor stretches it.


def splits() -> dict[str, list[Row]]:
    """The buckets take turns, so any slice is balanced. No formula comes twice."""
    seen: set[str] = set()
    buckets, attempts = cycle(_TEMPLATES), count()
    rows: dict[str, list[Row]] = {}
    for split, size in ROWS_PER_BUCKET.items():
        rows[split] = []
        for _ in range(size * len(_TEMPLATES)):
            bucket = next(buckets)
            text = next(text for text in (_formula(bucket, attempt) for attempt in attempts) if text not in seen)
            seen.add(text)
            rows[split].append({"image": ImageSource(partial(render, text)), "text": text, "bucket": bucket})
    return rows


def render(formula: str) -> Image.Image:
    from matplotlib import mathtext  # Takes a second, which only this task should pay.
    from matplotlib.font_manager import FontProperties

    font = FontProperties(family="DejaVu Serif", size=20, math_fontfamily="cm")
    # TeX sets a displayed formula's fractions at full size.
    displayed = formula.replace(r"\frac", r"\dfrac")
    ink = mathtext.MathTextParser("agg").parse(f"${displayed}$", _DOTS_PER_INCH, font, antialiased=True).image
    drawn, card = Image.fromarray(255 - np.asarray(ink)), Image.new("L", _CARD, 255)
    card.paste(drawn, ((card.width - drawn.width) // 2, (card.height - drawn.height) // 2))
    return card


def _formula(bucket: str, attempt: int) -> str:
    # A hash gives the same formulas in every version of every library.
    dice = iter(hashlib.sha256(f"{bucket} {attempt}".encode()).digest())
    template = _TEMPLATES[bucket][next(dice) % len(_TEMPLATES[bucket])]
    return re.sub("@(.)", lambda slot: _CHOICES[slot[1]][next(dice) % len(_CHOICES[slot[1]])], template)
