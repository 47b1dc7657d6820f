"""Lays a step's play out as a card for each environment."""

import math

from rich.console import Console
from rich.text import Text

from engine.core.records import Group, Rollout
from sessions.formatting.wording import number, one_line
from tui.rollouts.cards import View, framed
from tui.rollouts.cart import draw_cart
from tui.rollouts.episode_steps import actions_of, spelled_observation
from tui.widgets.language import say

_NARROWEST_CARD, _MOST_ACROSS = 19, 4
_LOWEST_CARD, _TALLEST_DRAWING = 7, 8


def draw_episodes(console: Console, group: Group, selected: int, width: int, height: int, view: View) -> Text:
    count = len(group.rollouts)
    columns = max(1, min(count, _MOST_ACROSS, width // _NARROWEST_CARD))
    rows = math.ceil(count / columns)
    visible = max(1, min(rows, height // _LOWEST_CARD))
    first_row, room = min(selected // columns // visible * visible, rows - visible), max(4, width // columns - 1)

    def card(index: int) -> list[Text]:
        rollout = group.rollouts[index]
        moment = min(len(rollout.token_ids) - 1, int(view.played * len(rollout.token_ids)))
        facts = [_actions(rollout, moment, room - 1), *_facts(rollout)]
        lines = max(1, min(_TALLEST_DRAWING, height // visible - 1 - len(facts)))
        scene = _scene(console, str(group.prompt), rollout.details["observations"][moment], room - 1, lines)
        title = f"{say('env')} {index + 1} · {say('return')} {number(rollout.details['episode_return'], '.4g')}"
        return framed(Text(title, "bold"), [*scene, *facts], room + 1, is_selected=index == selected)

    lines = []
    for row in range(first_row, first_row + visible):
        cards = map(card, range(row * columns, min(count, (row + 1) * columns)))
        lines += [Text().join(parts) for parts in zip(*cards, strict=True)]
    return Text("\n", no_wrap=True).join(lines)


def _scene(console: Console, environment: str, observation: list[float], width: int, height: int) -> list[Text]:
    if environment.startswith("CartPole") and len(observation) == 4:
        return draw_cart(observation, width, height)
    lines = list(Text(spelled_observation(observation), "dim").wrap(console, width))[:height]
    return lines + [Text() for _ in range(height - len(lines))]


def _actions(rollout: Rollout, moment: int, width: int) -> Text:
    """The latest that fit, up to the moment drawn. `|` is the end of an episode."""
    names, gap = actions_of(rollout), " " * (" " in rollout.completion)
    marked = (name + "|" * (step in rollout.details["ends"]) for step, name in enumerate(names[: moment + 1]))
    label = Text(f"{say('actions')} ", "dim")
    return Text.assemble(label, (one_line(gap.join(marked))[-max(1, width - label.cell_len) :], "cyan"))


def _facts(rollout: Rollout) -> list[Text]:
    last, shaped = number(rollout.details["last_return"], ".4g"), number(rollout.reward, ".4g")
    return [
        Text.assemble((f"{say('last episode')} ", "dim"), last),
        Text.assemble((f"{say('trained on')} ", "dim"), shaped),
    ]
