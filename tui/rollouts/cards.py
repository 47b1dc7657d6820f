"""Lays a group out as a grid of cards, one per completion."""

import math

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from engine.records import Group, Rollout
from sessions.wording import number, one_line, printable, question

_NARROWEST_CARD = 19
_COMFORTABLE_CARD = 30
_LEAST_TEXT_LINES = 1
_SHORTEST_NAME = 4


def draw_group(console: Console, group: Group, selected: int, width: int, height: int) -> Text:
    count = len(group.rollouts)
    lines = _prompt_lines(console, group, width, most=max(1, height // 5))
    height -= len(lines)
    columns = max(1, min(count, max(width // _COMFORTABLE_CARD, min(4, width // _NARROWEST_CARD))))
    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    card_width = width // columns
    scores = [_score_lines(rollout, card_width - 1) for rollout in group.rollouts]
    score_height = max(map(len, scores))
    # Rows that do not fit are reached by moving the selection.
    visible = max(1, min(rows, height // (1 + _LEAST_TEXT_LINES + score_height)))
    first_row = min(selected // columns // visible * visible, rows - visible)
    text_height = max(_LEAST_TEXT_LINES, height // visible - 1 - score_height)
    for row in range(first_row, first_row + visible):
        indices = range(row * columns, min(count, (row + 1) * columns))
        texts = [_text_lines(console, group.rollouts[index], card_width - 1, text_height) for index in indices]
        cards = [
            _card(
                group.rollouts[index],
                _filled(text, text_height) + _filled(scores[index], score_height),
                card_width,
                index == selected,
            )
            for index, text in zip(indices, texts, strict=True)
        ]
        lines += [Text().join(parts) for parts in zip(*cards, strict=True)]
    return Text("\n", no_wrap=True).join(lines)


def headline(rollout: Rollout) -> Text:
    """The total and the advantage, or how far the writing has come."""
    if rollout.reward is None:
        return Text(f"{'writing' if rollout.finish is None else 'written'} {len(rollout.token_ids)}", "italic")
    advantage = rollout.advantage or 0.0
    colour = "green" if advantage > 0 else "red" if advantage < 0 else ""
    return Text.assemble(
        (number(rollout.reward), "bold"), (f" adv {number(advantage, '+.2f') if advantage else '0'}", colour)
    )


def _prompt_lines(console: Console, group: Group, width: int, most: int) -> list[Text]:
    prompt = Text(one_line(question(group.prompt)), "bold")
    answer = Text()
    if group.answer is not None:
        # A worked answer ends with its result, so the end is what to keep.
        text, room = (
            one_line(group.answer),
            max(width // 3, width - prompt.cell_len - 10) if most == 1 else width // 3,
        )
        answer = Text.assemble(("  answer ", "dim"), (text if len(text) <= room else f"…{text[1 - room :]}", "cyan"))
    lines = list(prompt.wrap(console, width))
    if len(lines) < most and lines[-1].cell_len + answer.cell_len > width:
        return [*lines, answer[2:]]
    last = Text(" ").join(lines[min(most, len(lines)) - 1 :])
    last.truncate(max(1, width - answer.cell_len), overflow="ellipsis")
    return [*lines[: min(most, len(lines)) - 1], Text.assemble(last, answer)]


def _text_lines(console: Console, rollout: Rollout, width: int, height: int) -> list[Text]:
    content = printable(rollout.completion) if height > 4 else one_line(rollout.completion)
    text = Text(content) if content.strip() or rollout.finish is None else Text("(empty)", "dim italic")
    if rollout.finish != "stop":
        text.append(*(("▌", "") if rollout.finish is None else (" [cut]", "yellow")))
    lines = list(text.wrap(console, width, overflow="fold"))
    if len(lines) <= height:
        return lines
    # The end is where the writing goes on, and where the answer is.
    head = lines[: 0 if rollout.finish is None else height // 2]
    tail = lines[len(head) - height :]
    tail[0].rstrip()
    tail[0] = Text.assemble(("…", "dim"), tail[0][1:] if tail[0].cell_len >= width else tail[0])
    return head + tail


def _score_lines(rollout: Rollout, width: int) -> list[Text]:
    """Names are shortened to fit one line, for as long as they stay distinct."""
    values = [number(score).removesuffix(".00") for score in rollout.rewards.values()]
    names = list(rollout.rewards)
    # Sized for the longest values, so that every card shortens alike.
    while sum(cell_len(name) + len(" 0.00 ") for name in names) - 1 > width:
        length = max(map(len, names)) - 1
        shorter = [name[:length].rstrip("_-") for name in names]
        if length < _SHORTEST_NAME or len(set(shorter)) < len(names):
            names = list(rollout.rewards)
            break
        names = shorter
    lines: list[Text] = []
    for name, value in zip(names, values, strict=True):
        pair = Text.assemble((name[: max(1, width - len(value) - 1)], "dim"), f" {value}")
        if lines and lines[-1].cell_len + 1 + pair.cell_len <= width:
            lines[-1].append(" ").append(pair)
        else:
            lines.append(pair)
    return lines


def _filled(lines: list[Text], height: int) -> list[Text]:
    return lines + [Text() for _ in range(height - len(lines))]


def _card(rollout: Rollout, body: list[Text], width: int, is_selected: bool) -> list[Text]:
    corner, rule, side, style = ("┏", "━", "┃", "bold cyan") if is_selected else ("┌", "─", "│", "dim")
    title = Text.assemble((corner, style), " ", headline(rollout), " ", (rule * width, style))
    lines = [title, *(Text.assemble((side, style), line) for line in body)]
    for line in lines:
        line.truncate(width, overflow="crop", pad=True)
    return lines
