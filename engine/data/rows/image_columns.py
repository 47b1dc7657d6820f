"""Recognises the columns that hold a question's images."""

import re
from collections.abc import Sequence
from typing import Any

from engine.core.errors import InputError
from engine.data.column_names import USUAL_NAMES, plain
from engine.data.formats.text_formats import Row
from engine.data.images import is_embedded, looks_like_image
from engine.settings.data import OneSource

_IMAGE_WORD = re.compile("image|img|picture|photo|figure|diagram")
# What tells one of several images from the next: `image2`, `image_b`, `left_image`.
_ORDER = ("first", "left", "before", "second", "right", "after", "third", "fourth")
_PLACE = re.compile(rf"(?<![a-z])({'|'.join(_ORDER)}|question|option|choice|[a-h])(?![a-z])|\d+|(?<=image)[a-h]$")
# The answer, or the same image again.
_NOT_ASKED = re.compile("answer|solution|output|label|mask|annotation|segmentation|chosen|rejected|decoded|thumbnail")
# As opposed to a name or an address that only says where an image came from.
_NAME_OF_AN_IMAGE = re.compile(rf".*({_IMAGE_WORD.pattern})s?(_?(path|file)s?)?")


def may_name_images(name: str) -> bool:
    return plain(name) in USUAL_NAMES["image"] or bool(_IMAGE_WORD.search(name.lower()))


def image_columns(names: list[str], sample: Sequence[Row], data: OneSource, chosen: str | None) -> list[str]:
    """The chosen one or else the likeliest, with the others of its series in their order."""
    holding = [name for name in names if any(holds_images(name, row.get(name)) for row in sample)]
    usual = [name for each in USUAL_NAMES["image"] for name in holding if plain(name) == each]
    embedded = [name for name in holding if any(is_embedded(row.get(name)) for row in sample)]
    placed = sorted((name for name in holding if _PLACE.search(plain(name))), key=_place)
    named = [name for name in holding if _NAME_OF_AN_IMAGE.fullmatch(plain(name))]
    asked = [name for name in [*placed, *embedded, *named] if not _NOT_ASKED.search(name.lower())]
    if not (first := chosen or next(iter([*usual, *asked, *embedded]), None)):
        return []
    series = [name for name in placed if name in asked and (not chosen or _stem(name) == _stem(chosen))]
    columns = series if first in series else [first, *series]
    if not chosen and (others := [name for name in asked if name not in columns + usual]):
        raise InputError(
            f"{data.source}: both '{first}' and '{others[0]}' hold images. To show the model both, name them image_1 "
            f'and image_2. To show it one, set data.columns.image = "{first}".'
        )
    return columns


def holds_images(name: str, value: Any) -> bool:
    if is_embedded(value):
        return True
    if _IMAGE_WORD.search(name.lower()) and isinstance(value, str):
        # The model cannot be shown these, so they must be refused rather than passed over.
        return looks_like_image(value) or bool(re.match(r"https?://|.*\.(pdf|svg|dng|dcm)$", value, re.IGNORECASE))
    return (may_name_images(name) or may_name_images(_stem(name))) and looks_like_image(value)


def _stem(name: str) -> str:
    return _PLACE.sub("", plain(name)).strip("_")


def _place(name: str) -> list[tuple[int, str]]:
    """A question's images come before those of its choices."""
    places = [place[0] for place in _PLACE.finditer(plain(name))]
    ranks = {"question": -1} | {word: rank for rank, word in enumerate(_ORDER)} | {"option": 99, "choice": 99}
    return [(int(place) if place.isdigit() else ranks.get(place, 0), place) for place in places]
