"""All of a step's groups at a glance: a pane beside the cards, or one line above them."""

import math
from dataclasses import dataclass

from rich.text import Text
from textual.events import Click
from textual.message import Message
from textual.widget import Widget

from engine.core.records import Group
from engine.methods.metrics import mean_of_known
from sessions.formatting.wording import number, one_line, question, sparkline
from sessions.rollouts.search import has_tied
from tui.rollouts.cursor import Cursor
from tui.widgets.language import language, say
from tui.widgets.text import fitted

_ALONE_WIDTH, _COLUMN_WIDTH, _MOST_COLUMNS, _MOST_MARKS = 42, 27, 2, 8


def strip(groups: list[Group], chosen: int, width: int) -> Text:
    """A mark for each group, as high as its mean. One that tied is a dot."""
    means, tied = list(map(_mean, groups)), sum(map(has_tied, groups))
    counts = ""
    if any(mean is not None for mean in means) and len(groups[0].rollouts) > 1 and groups[0].rollouts[0].rewards:
        counts = say("{tied} of {count} groups tied", tied=tied, count=len(groups))
    room = max(1, width - Text(counts).cell_len - 4)
    first, line = max(0, min(chosen - room // 2, len(groups) - room)), Text()
    for index, level in list(enumerate(sparkline(means)))[first : first + room]:
        mark = ("·", "dim") if has_tied(groups[index]) else (level.replace(" ", "…"), "cyan")
        line.append_tokens([("[", "bold"), mark, ("]", "bold")] if index == chosen else [mark])
    return line + Text(f"  {counts}", "dim")


class StepPane(Widget):
    """A line for each group: its completions from worst to best, their mean, and its prompt."""

    @dataclass
    class Clicked(Message):
        index: int

    def __init__(self) -> None:
        super().__init__(classes="pane")
        self._groups: list[Group] = []
        self._chosen, self._first, self._language = 0, 0, ""

    def show(self, cursor: Cursor | None) -> None:
        groups = cursor.groups if cursor else []
        self.display = len(groups) > 1
        if not (cursor and self.display):
            return
        if groups is self._groups and (cursor.index, language()) == (self._chosen, self._language):
            return
        self._groups, self._chosen, self._language = groups, cursor.index, language()
        tied = sum(map(has_tied, groups))
        self.border_title = say("{count} groups", count=len(groups)) + (f" · {tied} {say('tied')}" if tied else "")
        self.border_subtitle = say("scores, mean, prompt")
        self.on_resize()
        self.refresh()

    def on_resize(self) -> None:
        self.styles.width = 2 + (_ALONE_WIDTH if self._columns == 1 else _COLUMN_WIDTH * self._columns)

    def on_click(self, event: Click) -> None:
        x, y = event.screen_offset - self.content_region.offset
        index = self._first + min(x // _COLUMN_WIDTH, self._columns - 1) * self._rows + y
        if self.content_region.contains(*event.screen_offset) and y < self._rows and index < len(self._groups):
            self.post_message(self.Clicked(index))

    def render(self) -> Text:
        groups, rows, page = self._groups, self._rows, self._rows * self._columns
        self._first, width = self._chosen // page * page, self.size.width // self._columns
        scores = [score for group in groups for score in _scores(group) if score is not None]
        scale = min(scores, default=0.0), max(scores, default=0.0)
        lines = [
            fitted(_line(group, index == self._chosen, scale), width - 1) + " "
            for index, group in list(enumerate(groups))[self._first : self._first + page]
        ]
        return Text("\n", no_wrap=True).join(Text().join(lines[row::rows]) for row in range(rows))

    @property
    def _columns(self) -> int:
        needed = math.ceil(len(self._groups) / max(1, self.size.height))
        return max(1, min(_MOST_COLUMNS, needed, self.app.size.width // 70))

    @property
    def _rows(self) -> int:
        return max(1, min(self.size.height, math.ceil(len(self._groups) / self._columns)))


def _scores(group: Group) -> list[float | None]:
    """A response from the data has no reward, but it has a loss."""
    return [
        each.details.get("nll", each.details.get("divergence")) if each.reward is None else each.reward
        for each in group.rollouts
    ]


def _mean(group: Group) -> float | None:
    return group.rollouts[0].details.get("margin", mean_of_known(_scores(group)))


def _line(group: Group, is_chosen: bool, scale: tuple[float, float]) -> Text:
    known, mean = sorted(score for score in _scores(group) if score is not None), _mean(group)
    count = min(_MOST_MARKS, len(group.rollouts))
    spread = [known[index * (len(known) - 1) // max(1, count - 1)] for index in range(count) if known]
    ended = sum(each.finish is not None for each in group.rollouts) * count // len(group.rollouts)
    line = Text.assemble(
        f"{'›' if is_chosen else ' '}{group.group + 1:>2} ",
        (sparkline(spread, *scale) or ("•" * ended).ljust(count, "·"), "" if has_tied(group) else "cyan"),
        f" {'' if mean is None else number(mean, '.0f' if abs(mean) >= 100 else '.2f'):>5} ",
        one_line(question(group.prompt)[: 2 * _ALONE_WIDTH]),
    )
    line.stylize("bold underline" if is_chosen else "dim" if has_tied(group) else "")
    return line
