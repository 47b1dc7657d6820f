"""An episode in colour. The model's words are plain and its calls cyan; what is not trained is dim, or red."""

import math
from collections.abc import Callable
from itertools import groupby

from rich.cells import cell_len
from rich.text import Text

from engine.core.records import Rollout
from sessions.formatting import transcripts
from sessions.formatting.transcripts import BRIEF, ENDING_MARKS, IN_FULL, Kind, Part, parts_of
from sessions.formatting.wording import one_line, printable
from tui.widgets.language import say

_STYLES = {Kind.WORDS: "", Kind.CALL: "cyan", Kind.ANSWER: "dim", Kind.ERROR: "red"}


def in_full(rollout: Rollout) -> Text:
    """A line for each part."""
    return Text("\n").join(
        _or_empty(part, rollout, Text(transcripts.indented(part, part.clipped(IN_FULL, say)), _STYLES[part.kind]))
        for part in parts_of(rollout)
    )


def in_a_line(rollout: Rollout) -> Text:
    return _joined(list(parts_of(rollout)), rollout, one_line)


def to_fit(rollout: Rollout, width: int, height: int) -> Text:
    """Line by line if there is room, and otherwise run together, which shows more of it."""
    text = _in_rounds(rollout, width)
    needed = sum(max(1, math.ceil(cell_len(line) / width)) for line in text.plain.split("\n"))
    return text if needed <= height else in_a_line(rollout)


def _in_rounds(rollout: Rollout, width: int) -> Text:
    """A turn shares a line with its answers if they all fit, so that a game of short moves takes a line for each."""
    lines = []
    for _, together in groupby(parts_of(rollout), lambda part: part.turn):
        parts = list(together)
        line = _joined(parts, rollout, _trimmed)
        fits = "\n" not in line.plain and cell_len(line.plain) <= width
        lines += [line] if fits else [_brief(part, rollout, _trimmed) for part in parts]
    return Text("\n").join(lines)


def ending_mark(rollout: Rollout) -> Text:
    mark = ENDING_MARKS.get(rollout.finish or "")
    return Text(f" {say(f'[{mark}]')}" if mark else "", "yellow")


def _trimmed(text: str) -> str:
    return printable(text.strip("\n"))


def _joined(parts: list[Part], rollout: Rollout, spell: Callable[[str], str]) -> Text:
    return Text().join(
        Text.assemble((transcripts.separator(before, part), "dim"), _brief(part, rollout, spell))
        for before, part in zip([None, *parts], parts, strict=False)
    )


def _brief(part: Part, rollout: Rollout, spell: Callable[[str], str]) -> Text:
    text = spell(part.text) if part.is_models else one_line(part.clipped(BRIEF, say))
    return _or_empty(part, rollout, Text(part.kind.value + text, _STYLES[part.kind]))


def _or_empty(part: Part, rollout: Rollout, text: Text) -> Text:
    is_being_written = rollout.finish is None and part.turn == transcripts.turn_count(rollout.turns) - 1
    return Text(say("(empty)"), "dim italic") if not (text.plain.strip() or is_being_written) else text
