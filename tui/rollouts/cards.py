"""Lays a group out beneath its prompt: a card for each completion, or a line where cards would hide some."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from engine.core.records import Group
from sessions.formatting.wording import brief, number, one_line, printable, question
from tui.rollouts.contents import Card, advantage_of, card_count, cards_of
from tui.rollouts.diff import Diff, with_marks_beneath
from tui.rollouts.picture import draw_picture
from tui.widgets.language import say
from tui.widgets.text import fitted

_NARROWEST_CARD = 19
_COMFORTABLE_CARD = 30
_LEAST_TEXT_LINES, _USUAL_TEXT_LINES = 3, 4
_SHORTEST_NAME = 4
_LEAST_TEXT, _LONGEST_NAME, _LONGEST_NAME_IN_A_CELL = 30, 12, 6
_GAP = 3
_NARROWEST_TEXT = 24
_MOST_PICTURE_ROWS = 14
_MOST_PICTURES = 4


@dataclass(frozen=True)
class View:
    """How a group is shown, beyond its own text."""

    images: list[Path] = field(default_factory=list)
    diff: Diff = Diff.OFF
    in_colour: bool = True
    # The share of a step's play that has been shown.
    played: float = 1.0


def draw_group(console: Console, group: Group, selected: int, width: int, height: int, view: View) -> Text:
    count = card_count(group)
    if view.images:
        most = min(height, 2 * (height - count - 1))
        lines = _pictured_heading(console, group, view.images, width, most, view.in_colour)
    else:
        lines = _prompt_lines(console, group, width, most=max(1, min(height // 5, height - count - 1)))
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
        lines += _draw_lines(cards_of(group, view.diff, one_line), selected, width, height, view.diff)
        return Text("\n", no_wrap=True).join(lines)
    text_height = max(1, min(height // visible - 1 - score_height, wanted))

    def card(index: int) -> list[Text]:
        most = max(1, text_height // rows_per_line)
        text = _shortened(texts[index], room, most, is_growing=contents[index].rollout.finish is None)
        text = with_marks_beneath(text)[:text_height] if view.diff is Diff.MARKED else text
        body = filled(text, text_height) + filled(scores[index], score_height)
        return framed(contents[index].headline, body, room + 1, is_selected=index == selected)

    return Text("\n", no_wrap=True).join(lines + in_a_grid(card, count, columns, visible, selected))


def in_a_grid(card: Callable[[int], list[Text]], count: int, columns: int, visible: int, selected: int) -> list[Text]:
    """The `visible` rows of cards that have the selected one among them."""
    first_row, lines = min(selected // columns // visible * visible, math.ceil(count / columns) - visible), []
    for row in range(first_row, first_row + visible):
        cards = map(card, range(row * columns, min(count, (row + 1) * columns)))
        lines += [Text().join(parts) for parts in zip(*cards, strict=True)]
    return lines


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


def filled(lines: list[Text], height: int) -> list[Text]:
    return lines + [Text() for _ in range(height - len(lines))]


def framed(heading: Text, body: list[Text], width: int, is_selected: bool) -> list[Text]:
    corner, rule, side, style = ("┏", "━", "┃", "bold cyan") if is_selected else ("┌", "─", "│", "dim")
    title = Text.assemble((corner, style), " ", heading, " ", (rule * width, style))
    lines = [title, *(Text.assemble((side, style), line) for line in body)]
    for line in lines:
        line.truncate(width, overflow="crop", pad=True)
    return lines


def _draw_lines(cards: list[Card], selected: int, width: int, height: int, diff: Diff) -> list[Text]:
    """If even lines are too many, those that are shown are the best, the selected and their like."""
    each_takes = 2 if diff is Diff.MARKED else 1
    rewards = [card.rollout.reward for card in cards]
    best = max((reward for reward in rewards if reward is not None), default=None)
    has_heading = height > each_takes * len(cards)
    by_worth = sorted(range(len(cards)), key=lambda index: -(rewards[index] or 0.0))
    wanted = list(dict.fromkeys([by_worth[0], selected, *by_worth]))
    shown = sorted(wanted[: max(1, (height - has_heading) // each_takes)])
    columns = _columns(cards, width, has_heading)
    widths = [max(cell.cell_len for cell in column) for column in columns]

    def cells(row: int) -> Text:
        return Text(" ").join(fitted(column[row], size) for column, size in zip(columns, widths, strict=True))

    room = max(1, width - sum(widths) - len(widths) - 3)
    kind = say("episode" if cards[0].rollout.turns else "completion")
    lines = [Text.assemble("   ", cells(0), f" {kind}", style="dim")] if has_heading else []
    for index in shown:
        is_best = rewards[index] == best and len(set(rewards)) > 1
        pointer, star = "›" if index == selected else " ", "★ " if is_best else "  "
        start = Text.assemble((pointer, "bold cyan"), (star, "yellow"), cells(index + 1), " ")
        text = [_one_line(cards[index], room)]
        if index == selected and diff is Diff.OFF:
            text[0].stylize("bold")
        first, *marks = with_marks_beneath(text) if diff is Diff.MARKED else text
        lines += [start + first, *(Text(" " * start.cell_len) + each for each in marks)]
    if hidden := len(cards) - len(shown):
        more = Text(f" {say('{count} more: ← →', count=hidden)}", "dim")
        lines[-1] = fitted(lines[-1], width - more.cell_len) + more
    return lines


def _columns(cards: list[Card], width: int, has_heading: bool) -> list[list[Text]]:
    """Each begins with its heading, or else its cells are named. The last rewards give way to the text."""

    def column(name: str, cells: Iterable[Text]) -> list[Text]:
        if has_heading:
            return [Text(name[:_LONGEST_NAME]), *cells]
        label = f"{name[:_LONGEST_NAME_IN_A_CELL].rstrip('_-')} ", "dim"
        return [Text(), *(Text.assemble(label, cell) for cell in cells)]

    if cards[0].rollout.reward is None or cards[0].rollout.advantage is None:
        columns = [[Text(), *(card.headline for card in cards)]]
    else:
        totals = [Text(number(card.rollout.reward), "bold") for card in cards]
        advantages = [Text(*advantage_of(card.rollout)) for card in cards]
        columns = [[Text(say("reward") if has_heading else ""), *totals], column(say("adv"), advantages)]
    for name in cards[0].scores:
        scores = column(name, (Text(brief(card.scores.get(name))) for card in cards))
        if sum(1 + max(cell.cell_len for cell in each) for each in [*columns, scores]) <= width - _LEAST_TEXT:
            columns.append(scores)
    return columns


def _one_line(card: Card, room: int) -> Text:
    """The end is kept: it is where the writing goes on, and where the answer is."""
    text = card.text_with_ending
    if text.cell_len <= room:
        return text
    head = Text() if card.rollout.finish is None else text[: room // 2]
    head.truncate(room // 2)
    tail = text[-room:]
    while tail and head.cell_len + 1 + tail.cell_len > room:
        tail = tail[1:]
    return Text.assemble(head, ("…", "dim"), tail)


def _prompt_lines(console: Console, group: Group, width: int, most: int) -> list[Text]:
    prompt = Text(one_line(question(group.prompt)), "bold")
    answer = Text()
    if group.answer is not None:
        # A worked answer ends with its result, so the end is what to keep.
        text = one_line(group.answer)
        room = max(width // 3, width - prompt.cell_len - 10) if most == 1 else width // 3
        end = text if len(text) <= room else f"…{text[1 - room :]}"
        answer = Text.assemble((f"  {say('answer')} ", "dim"), (end, "cyan"))
    lines = list(prompt.wrap(console, width))
    if len(lines) < most and lines[-1].cell_len + answer.cell_len > width:
        return [*lines, answer[2:]]
    last = Text(" ").join(lines[min(most, len(lines)) - 1 :])
    last.truncate(max(1, width - answer.cell_len), overflow="ellipsis")
    return [*lines[: min(most, len(lines)) - 1], Text.assemble(last, answer)]


def _pictured_heading(
    console: Console, group: Group, images: list[Path], width: int, height: int, in_colour: bool
) -> list[Text]:
    """The words go beside the pictures if they leave room, and otherwise below."""
    rows = max(2, min(height // 2, _MOST_PICTURE_ROWS))
    pictures = _side_by_side(images, width, rows, in_colour)
    room = width - max(line.cell_len for line in pictures) - _GAP
    if room < _NARROWEST_TEXT:
        return [*pictures, *_words(console, group, width, most=1 if height < 16 else 3)]
    return _joined([pictures, _words(console, group, room, most=max(3, len(pictures)))])


def _words(console: Console, group: Group, width: int, most: int) -> list[Text]:
    """Where there is not room for both, the answer comes before the prompt, which rarely differs."""
    answer = Text.assemble((f"{say('answer')} ", "dim"), (one_line(group.answer), "cyan"))
    answer_lines = [] if group.answer is None else _clipped(console, answer, width, max(1, most - 1))
    prompt = Text(one_line(question(group.prompt)), "bold")
    return _clipped(console, prompt, width, most - len(answer_lines)) + answer_lines


def _clipped(console: Console, text: Text, width: int, most: int) -> list[Text]:
    if most == 1:
        lines = [text[:width], text[width:]] if text.cell_len > width else [text]
    else:
        lines = list(text.wrap(console, width, overflow="fold"))
    if len(lines) > most > 0:
        lines[most - 1].truncate(width - 1)
        lines[most - 1].append("…")
    return lines[:most]


def _side_by_side(images: list[Path], width: int, height: int, in_colour: bool) -> list[Text]:
    shown = images[:_MOST_PICTURES]
    each = max(1, (width + _GAP) // len(shown) - _GAP)
    return _joined([list(draw_picture(path, each, height, in_colour)) for path in shown])


def _joined(columns: list[list[Text]]) -> list[Text]:
    widths = [max((line.cell_len for line in column), default=0) for column in columns]
    return [
        Text(" " * _GAP).join(part + " " * (width - part.cell_len) for part, width in zip(parts, widths, strict=True))
        for parts in zip_longest(*columns, fillvalue=Text())
    ]
