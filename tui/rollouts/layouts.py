"""How each method's groups are laid out in the pane."""

from collections.abc import Callable
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from engine.core.records import Group
from engine.methods.base import Method
from tui.rollouts.cards import View, draw_group
from tui.rollouts.episode_cards import draw_episodes
from tui.rollouts.lab import draw_lab


@dataclass(frozen=True)
class Layout:
    """One that `moves` is drawn at each moment of its step in turn."""

    title: str
    draw: Callable[[Console, Group, int, int, int, View], Text]
    has_groups: bool = False
    moves: bool = False


LAYOUTS = {
    "episodes": Layout("Episodes", draw_episodes, moves=True),
    "lab": Layout("Ratios", draw_lab),
    "rollouts": Layout("Rollouts", draw_group, has_groups=True),
}


def layout_for(method: Method | None) -> Layout:
    return LAYOUTS[(method or Method).layout]
