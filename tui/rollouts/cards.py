"""Lays a group out as a grid of cards, one per completion."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from engine.core.records import Group
from sessions.formatting.wording import brief, one_line, printable
from tui.rollouts.contents import Card, card_count, cards_of
from tui.rollouts.contents import headline as headline
from tui.rollouts.diff import Diff, with_marks_beneath
from tui.rollouts.heading import pictured_heading, prompt_lines
from tui.rollouts.lines import draw_lines

_NARROWEST_CARD = 19
_COMFORTABLE_CARD = 30
_LEAST_TEXT_LINES, _USUAL_TEXT_LINES = 3, 4
_SHORTEST_NAME = 4


@dataclass(frozen=True)
class View:
    """How a group is shown, beyond its own text."""

    images: list[Path] = field(default_factory=list)
    diff: Diff = Diff.OFF
    in_colour: bool = True
    # The share of a step's play that has been shown.
    played: float = 1.0


def draw_group(
    console: Console, group: Group, selected: int, width: int, height: int, view: View | None = None
) -> Text:
    count, view = card_count(group), view or View()
    if view.images:
        lines = pictured_heading(
            console, group, view.images, width, min(height, 2 * (height - count - 1)), view.in_colour
        )
    else:
        lines = prompt_lines(console, group, width, most=max(1, min(height // 5, height - count - 1)))
    height -= len(lines)
    # Edits are hard to follow in a line that is folded many times.
    is_long = view.diff is not Diff.OFF and len(str(group.answer)) >= _NARROWEST_CARD
    narrowest = 2 * _NARROWEST_CARD if is_long else _NARROWEST_CARD
    columns = max(1, min(count, max(width // max(narrowest, _COMFORTABLE_CARD), min(4, width // narrowest))))
    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    room = max(1, width // columns - 1)
    contents = cards_of(group, view.diff, printable if height // rows > 6 else one_line, (room, height // rows - 2))
    texts = [list(each.text_with_ending.wrap(console, room, overflow="fold")) for each in contents]
    rows_per_line = 2 if view.diff is Diff.MARKED else 1
    wanted = rows_per_line * max(map(len, texts))
    scores = _score_lines(contents, room, shorten=False)
    if 1 + wanted + max(map(len, scores)) > height // rows:
        scores = _score_lines(contents, room, shorten=True)
    score_height = max(map(len, scores))
    least_text = 1 if view.diff is Diff.OFF else min(wanted, _USUAL_TEXT_LINES)
    visible = max(1, min(rows, height // (1 + least_text + score_height)))
    if count > 2 and (visible < rows or height // rows - 1 - score_height < _LEAST_TEXT_LINES):
        return Text("\n", no_wrap=True).join(
            lines + draw_lines(cards_of(group, view.diff, one_line), selected, width, height, view.diff)
        )
    first_row = min(selected // columns // visible * visible, rows - visible)
    text_height = max(1, min(height // visible - 1 - score_height, max(wanted + 1, _USUAL_TEXT_LINES)))

    def card(index: int) -> list[Text]:
        most = max(1, text_height // rows_per_line)
        text = _shortened(texts[index], room, most, is_growing=contents[index].rollout.finish is None)
        text = with_marks_beneath(text)[:text_height] if view.diff is Diff.MARKED else text
        body = _filled(text, text_height) + _filled(scores[index], score_height)
        return framed(contents[index].headline, body, room + 1, is_selected=index == selected)

    for row in range(first_row, first_row + visible):
        cards = map(card, range(row * columns, min(count, (row + 1) * columns)))
        lines += [Text().join(parts) for parts in zip(*cards, strict=True)]
    return Text("\n", no_wrap=True).join(lines)


def _shortened(lines: list[Text], width: int, height: int, is_growing: bool) -> list[Text]:
    """The end is kept: it is where the writing goes on, and where the answer is."""
    if len(lines) <= height:
        return lines
    head = lines[: 0 if is_growing else height // 2]
    resumed, *rest = lines[len(head) - height :]
    resumed.rstrip()
    return [*head, Text.assemble(("…", "dim"), resumed[1:] if resumed.cell_len >= width else resumed), *rest]


def _score_lines(cards: list[Card], width: int, shorten: bool) -> list[list[Text]]:
    """Each card's notes, and its scores broken into lines at the same places."""
    names = list(cards[0].scores)
    values = [[brief(card.scores.get(name)) for name in names] for card in cards]
    value_widths = [max(map(len, column)) + 1 for column in zip(*values, strict=True)]
    if shorten:
        names = _fitting_names(names, width - sum(value_widths) - len(names) + 1)
    layout: list[list[int]] = []
    used = width
    for index, name in enumerate(names):
        used += 1 + cell_len(name) + value_widths[index]
        if used > width:
            layout.append([])
            used = cell_len(name) + value_widths[index]
        layout[-1].append(index)

    def pair(index: int, value: str) -> Text:
        return Text.assemble((names[index][: max(1, width - value_widths[index])], "dim"), f" {value}")

    return [
        [*card.notes, *(Text(" ").join(pair(index, row[index]) for index in line) for line in layout)]
        for card, row in zip(cards, values, strict=True)
    ]


def _fitting_names(names: list[str], room: int) -> list[str]:
    """Cut to fit in `room` together, if they stay distinct."""
    for length in range(max(map(len, names), default=0), _SHORTEST_NAME - 1, -1):
        shorter = [name[:length].rstrip("_-") for name in names]
        if sum(map(cell_len, shorter)) <= room and len(set(shorter)) == len(names):
            return shorter
    return names


def _filled(lines: list[Text], height: int) -> list[Text]:
    return lines + [Text() for _ in range(height - len(lines))]


def framed(heading: Text, body: list[Text], width: int, is_selected: bool) -> list[Text]:
    corner, rule, side, style = ("┏", "━", "┃", "bold cyan") if is_selected else ("┌", "─", "│", "dim")
    title = Text.assemble((corner, style), " ", heading, " ", (rule * width, style))
    lines = [title, *(Text.assemble((side, style), line) for line in body)]
    for line in lines:
        line.truncate(width, overflow="crop", pad=True)
    return lines
