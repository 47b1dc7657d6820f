"""The modifiers of `loss_scale`: how much each token of a reply counts."""

import re
from collections.abc import Iterator
from itertools import accumulate

_EMPTY_THINK = re.compile(r"\s*<think>\s*</think>\s*")
_TOOL_CALL = re.compile(r"<tool_call>.*?</tool_call>", re.DOTALL)
# Each marker's own weight, and that of the text up to the next marker.
_REACT = {
    "Action:": (2.0, 2.0),
    "Action Input:": (2.0, 2.0),
    "Observation:": (2.0, 0.0),
    "Thought:": (1.0, 1.0),
    "Final Answer:": (1.0, 1.0),
}
_REACT_MARKER = re.compile("|".join(_REACT))

Span = tuple[int, int, float]


def modifier_weights(pieces: list[str], modifiers: list[str], opened: str = "") -> list[float]:
    """One per token, given each one's text. `opened` is a tag that the template wrote before them."""
    text = opened + "".join(pieces)
    by_character = [1.0] * len(text)
    for modifier in modifiers:
        for start, end, weight in _spans(modifier, text):
            by_character[start:end] = [each * weight for each in by_character[start:end]]
    starts = accumulate(map(len, pieces), initial=len(opened))
    # A token that straddles a boundary goes with its first visible character.
    return [
        by_character[start + (len(piece) - len(piece.lstrip()) if piece.strip() else 0)] if piece else 1.0
        for start, piece in zip(starts, pieces, strict=False)
    ]


def _spans(modifier: str, text: str) -> Iterator[Span]:
    if modifier == "ignore_empty_think" and (empty_block := _EMPTY_THINK.match(text)):
        yield 0, empty_block.end(), 0.0
    elif modifier == "hermes":
        yield from ((*call.span(), 2.0) for call in _TOOL_CALL.finditer(text))
    elif modifier == "react":
        markers = list(_REACT_MARKER.finditer(text))
        for marker, end in zip(markers, [*(each.start() for each in markers[1:]), len(text)], strict=False):
            own, following = _REACT[marker[0]]
            yield *marker.span(), own
            yield marker.end(), end, following
