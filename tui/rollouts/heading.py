"""What stands above a group's cards: its prompt, its images and its answer."""

from itertools import zip_longest
from pathlib import Path

from rich.console import Console
from rich.text import Text

from engine.core.records import Group
from sessions.formatting.wording import one_line, question
from tui.rollouts.picture import draw_picture
from tui.widgets.language import say

_GAP = 3
_NARROWEST_TEXT = 24
_MOST_PICTURE_ROWS = 14
_MOST_PICTURES = 4


def prompt_lines(console: Console, group: Group, width: int, most: int) -> list[Text]:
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


def pictured_heading(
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
