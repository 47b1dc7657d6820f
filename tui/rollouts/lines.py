"""Lays a group out with a line for each completion, where cards would hide some of them."""

from collections.abc import Iterable

from rich.text import Text

from sessions.formatting.wording import brief, number
from tui.rollouts.contents import Card
from tui.rollouts.diff import Diff, with_marks_beneath
from tui.widgets.columns import fitted
from tui.widgets.language import say

_LEAST_TEXT, _LONGEST_NAME, _LONGEST_NAME_IN_A_CELL = 30, 12, 6


def draw_lines(cards: list[Card], selected: int, width: int, height: int, diff: Diff) -> list[Text]:
    """If even lines are too many, those that are shown are the best, the selected and their like."""
    each_takes = 2 if diff is Diff.MARKED else 1
    rewards = [card.rollout.reward for card in cards]
    best = max((reward for reward in rewards if reward is not None), default=None)
    has_heading = height > each_takes * len(cards)
    by_worth = sorted(range(len(cards)), key=lambda index: -(rewards[index] or 0.0))
    shown = sorted(
        list(dict.fromkeys([by_worth[0], selected, *by_worth]))[: max(1, (height - has_heading) // each_takes)]
    )
    columns = _columns(cards, width, has_heading)
    widths = [max(cell.cell_len for cell in column) for column in columns]

    def cells(row: int) -> Text:
        return Text(" ").join(fitted(column[row], size) for column, size in zip(columns, widths, strict=True))

    room = max(1, width - sum(widths) - len(widths) - 3)
    lines = [
        Text.assemble("   ", cells(0), f" {say('episode' if cards[0].rollout.turns else 'completion')}", style="dim")
    ] * has_heading
    for index in shown:
        is_best = rewards[index] == best and len(set(rewards)) > 1
        start = Text.assemble(
            ("›" if index == selected else " ", "bold cyan"),
            ("★ " if is_best else "  ", "yellow"),
            cells(index + 1),
            " ",
        )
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
        return [
            Text(),
            *(Text.assemble((f"{name[:_LONGEST_NAME_IN_A_CELL].rstrip('_-')} ", "dim"), cell) for cell in cells),
        ]

    def advantage(card: Card) -> Text:
        value = card.rollout.advantage or 0.0
        return Text(number(value, "+.2f") if value else "0", "green" if value > 0 else "red" if value < 0 else "")

    if cards[0].rollout.reward is None or cards[0].rollout.advantage is None:
        columns = [[Text(), *(card.headline for card in cards)]]
    else:
        columns = [
            [Text(say("reward") * has_heading), *(Text(number(card.rollout.reward), "bold") for card in cards)],
            column(say("adv"), map(advantage, cards)),
        ]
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
