"""Lays a step's play out as a card for each environment."""

import math

import numpy as np
from PIL import Image, ImageDraw
from rich.console import Console
from rich.text import Text

from engine.core.records import Group, Rollout
from sessions.formatting.wording import number, one_line
from tui.rollouts.cards import View, filled, framed, in_a_grid
from tui.rollouts.contents import actions_of, spelled_observation
from tui.rollouts.picture import braille
from tui.widgets.language import say

_NARROWEST_CARD, _MOST_ACROSS = 19, 4
_LOWEST_CARD, _TALLEST_DRAWING = 7, 8
_TRACK_END = 2.4
# An episode ends at 12°, which at this size would hardly show.
_ANGLE_SHOWN = 2.5


def draw_episodes(console: Console, group: Group, selected: int, width: int, height: int, view: View) -> Text:
    count = len(group.rollouts)
    columns = max(1, min(count, _MOST_ACROSS, width // _NARROWEST_CARD))
    rows = math.ceil(count / columns)
    visible = max(1, min(rows, height // _LOWEST_CARD))
    room = max(4, width // columns - 1)

    def card(index: int) -> list[Text]:
        rollout = group.rollouts[index]
        moment = min(len(rollout.token_ids) - 1, int(view.played * len(rollout.token_ids)))
        facts = [_actions(rollout, moment, room - 1), *_facts(rollout)]
        lines = max(1, min(_TALLEST_DRAWING, height // visible - 1 - len(facts)))
        scene = _scene(console, str(group.prompt), rollout.details["observations"][moment], room - 1, lines)
        title = f"{say('env')} {index + 1} · {say('return')} {number(rollout.details['episode_return'], '.4g')}"
        return framed(Text(title, "bold"), [*scene, *facts], room + 1, is_selected=index == selected)

    return Text("\n", no_wrap=True).join(in_a_grid(card, count, columns, visible, selected))


def _scene(console: Console, environment: str, observation: list[float], width: int, height: int) -> list[Text]:
    if environment.startswith("CartPole") and len(observation) == 4:
        return draw_cart(observation, width, height)
    return filled(list(Text(spelled_observation(observation), "dim").wrap(console, width))[:height], height)


def _actions(rollout: Rollout, moment: int, width: int) -> Text:
    """The latest that fit, up to the moment drawn. `|` is the end of an episode."""
    names, gap = actions_of(rollout), " " if " " in rollout.completion else ""
    marked = (f"{name}|" if step in rollout.details["ends"] else name for step, name in enumerate(names[: moment + 1]))
    label = Text(f"{say('actions')} ", "dim")
    return Text.assemble(label, (one_line(gap.join(marked))[-max(1, width - label.cell_len) :], "cyan"))


def _facts(rollout: Rollout) -> list[Text]:
    last, shaped = number(rollout.details["last_return"], ".4g"), number(rollout.reward, ".4g")
    return [
        Text.assemble((f"{say('last episode')} ", "dim"), last),
        Text.assemble((f"{say('trained on')} ", "dim"), shaped),
    ]


def draw_cart(observation: list[float], width: int, height: int) -> list[Text]:
    """CartPole's cart and pole, in Braille dots."""
    position, _, angle, _ = observation
    canvas = Image.new("1", (2 * width, 4 * height))
    pen, floor, half = ImageDraw.Draw(canvas), canvas.height - 1, max(2, canvas.width // 14)
    along = min(1.0, max(-1.0, position / _TRACK_END))
    middle, top = round((canvas.width - 1) / 2 + along * (canvas.width / 2 - half - 1)), floor - 3
    pen.line([(0, floor), (canvas.width, floor)], fill=1)
    pen.rectangle([(middle - half, top), (middle + half, floor - 2)], fill=1)
    lean = min(math.pi / 2, max(-math.pi / 2, _ANGLE_SHOWN * angle))
    pen.line([(middle, top), (middle + round(top * math.sin(lean)), top - round(top * math.cos(lean)))], fill=1)
    return braille(np.asarray(canvas))
