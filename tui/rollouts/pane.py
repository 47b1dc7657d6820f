"""The rollouts pane: one group at a time, and the keys that move through groups."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text
from textual.binding import Binding
from textual.widget import Widget

from engine.core.records import Group
from sessions.formatting.wording import one_line
from tui.followed_run import FollowedRun
from tui.rollouts.cards import View, draw_group
from tui.rollouts.contents import card_count
from tui.rollouts.cursor import Cursor
from tui.rollouts.diff import Diff, is_transcription, legend
from tui.rollouts.episode_cards import draw_episodes
from tui.rollouts.inspector import Inspector, TokenView
from tui.rollouts.lab import draw_lab
from tui.rollouts.overview import strip
from tui.widgets.language import language, say


@dataclass(frozen=True)
class Layout:
    """How a method's groups are laid out. One that `moves` is drawn at each moment of its step in turn."""

    title: str
    draw: Callable[[Console, Group, int, int, int, View], Text]
    has_groups: bool = False
    moves: bool = False


_GROUPS_REMEMBERED = 24
LAYOUTS = {
    "episodes": Layout("Episodes", draw_episodes, moves=True),
    "lab": Layout("Ratios", draw_lab),
    "rollouts": Layout("Rollouts", draw_group, has_groups=True),
}


class RolloutsPane(Widget, can_focus=True):
    BINDINGS = [
        Binding("enter", "inspect", "inspect"),
        Binding("i", "tokens", show=False),
        Binding("d", "next_diff", show=False),
        Binding("left", "select(-1)", show=False),
        Binding("right", "select(1)", show=False),
        Binding("up,k", "go('move_by_groups', -1)", show=False),
        Binding("down,j", "go('move_by_groups', 1)", show=False),
        Binding("left_square_bracket,pageup", "go('move_by_steps', -1)", show=False),
        Binding("right_square_bracket,pagedown", "go('move_by_steps', 1)", show=False),
        Binding("g,home", "go('go_to_first_step')", show=False),
        Binding("l,end", "go('follow')", show=False),
    ]

    def __init__(self) -> None:
        super().__init__(classes="pane")
        self._run: FollowedRun | None = None
        self.cursor: Cursor | None = None
        self._drawn: tuple[Group | None, int, bool, View] = (None, 0, True, View())
        self._selected, self._language = 0, ""
        self._chosen_diff: Diff | None = None
        self._kind = LAYOUTS["rollouts"]
        # Whether to sum the step up in a line, for want of a pane that does.
        self.has_strip, self._step_drawn = True, list[Group]()
        self.most_height, self._heights = 0, dict[tuple[int, int], int]()
        self._measured_in: object = None
        self._text: tuple[tuple[int, int], Text] | None = None

    def show(self, run: FollowedRun | None) -> None:
        if run is not self._run:
            self._run, self.cursor, self._selected = run, Cursor(run) if run else None, 0
            self._chosen_diff, self._language = None, ""
            self._kind = LAYOUTS[run.settings.method.layout if run else "rollouts"]
        self._redraw()

    def wanted_height(self) -> int:
        """Within `most_height`. It is that of the tallest group of late, so that the panes do not jump about."""
        group = self._drawn[0]
        if not (group and self.has_groups and self.size.width) or self.is_maximized:
            return self.most_height
        if self._measured_in != (room := (self._run, self.size.width, self.most_height)):
            self._measured_in, self._heights = room, {}
        place = group.step, group.group
        height = max(self._heights.pop(place, 0), self.render().plain.count("\n") + 1 + self.gutter.height)
        self._heights = dict([*self._heights.items(), (place, height)][-_GROUPS_REMEMBERED:])
        return min(self.most_height, max(self._heights.values()))

    def render(self) -> Text:
        """As if it had all the height that it may. The workbench gives what is left over to the curves."""
        room = self.size.width, self.size.height if self.is_maximized else self.most_height - self.gutter.height
        if self._text is None or self._text[0] != room:
            self._text = room, self._drawn_in(*room)
        return self._text[1]

    def _drawn_in(self, width: int, height: int) -> Text:
        (group, selected, _, view), groups = self._drawn, self._step_drawn
        if group is None:
            promise = say("Each prompt's completions will appear here, side by side.")
            return Text(promise if self.has_groups else "", "dim")
        above = [strip(groups, self.cursor.index, width)] if groups and self.cursor else []
        cards = self._kind.draw(self.app.console, group, selected, width, height - len(above), view)
        return Text("\n").join([*above, cards])

    @property
    def has_groups(self) -> bool:
        return self._kind.has_groups

    @property
    def selected(self) -> int:
        return self._drawn[1]

    def action_inspect(self) -> None:
        group, selected, _, view = self._drawn
        if group:
            self.app.push_screen(Inspector(group, selected, view))

    @property
    def held_step(self) -> int | None:
        cursor = self.cursor
        return cursor.group.step if cursor and cursor.group and not (cursor.following or cursor.is_held_out) else None

    def go_to(self, step: int, group: int | None = None, selected: int = 0) -> None:
        if self.cursor:
            self.cursor.go_to(step, group)
            self._selected = selected
        self._redraw()

    def action_tokens(self) -> None:
        group, selected, *_ = self._drawn
        if group and self.cursor and self._kind.has_groups:
            self.app.push_screen(TokenView(group, selected, self.cursor.groups[0].printed))

    def action_next_diff(self) -> None:
        choices = [diff for diff in Diff if diff is not Diff.COLOURED or not self.app.no_color]
        self._chosen_diff = choices[(choices.index(self._drawn[3].diff) + 1) % len(choices)]
        self._redraw()

    def action_select(self, change: int) -> None:
        if group := self._drawn[0]:
            self._selected = (self._drawn[1] + change) % card_count(group)
        self._redraw()

    def action_go(self, move: str, *change: int) -> None:
        """`move` names a method of the cursor."""
        if self.cursor:
            getattr(self.cursor, move)(*change)
        self._redraw()

    def _redraw(self) -> None:
        cursor = self.cursor
        if cursor:
            cursor.refresh()
        group = cursor.group if cursor else None
        selected = min(self._selected, card_count(group) - 1) if group else 0
        view = self._view(group)
        drawn = (group, selected, cursor.following if cursor else True, view)
        step = cursor.groups if cursor and self.has_strip and self.has_groups and cursor.groups[1:] else []
        if (drawn, language(), step) == (self._drawn, self._language, self._step_drawn):
            return
        self._drawn, self._language, self._step_drawn, self._text = drawn, language(), step, None
        self.border_title = Text(" · ".join(self._title()))
        self.border_subtitle = self._subtitle(" · ".join(self._hints(selected)), view.diff)
        self.refresh()

    def _title(self) -> Iterator[str]:
        cursor = self.cursor
        yield say("Held-out" if cursor and cursor.is_held_out else self._kind.title)
        if not (cursor and (group := cursor.group)):
            return
        yield say("step {step}", step=group.step)
        if self.has_groups:
            total = self._run.progress.total if cursor.is_held_out and self._run else len(cursor.groups)
            yield say("group {group}", group=f"{group.group + 1}/{total}")
        if group.bucket:
            yield one_line(group.bucket)
        if len(group.rollouts) > 1 and all(rollout.advantage == 0 for rollout in group.rollouts):
            yield say("tied")
        yield say("following" if cursor.following else "held")

    def _hints(self, selected: int) -> Iterator[str]:
        if not (self.cursor and (group := self.cursor.group)):
            return
        yield f"←→ {selected + 1}/{card_count(group)}"
        yield from [say("↑↓ group · [ ] step"), say("i tokens")] if self.has_groups else [say("[ ] step")]
        if self.has_groups and group.rollouts[0].rewards:
            yield say("+ - pin")
        if not self.cursor.following:
            yield say("l follow")

    def _view(self, group: Group | None) -> View:
        if group is None or self._run is None:
            return View()
        usual = Diff.MARKED if self.app.no_color else Diff.COLOURED
        diff = self._chosen_diff or (usual if is_transcription(group) else Diff.OFF)
        played = self.cursor.played if self.cursor and self._kind.moves else 1.0
        return View(self._run.session.image_paths(group), diff, not self.app.no_color, played)

    def _subtitle(self, hints: str, diff: Diff) -> Text:
        if diff is Diff.OFF:
            return Text(hints)
        key = Text.assemble("d ", legend(diff), " · ")
        # The selection's place is the hint that cannot be guessed.
        return key + (hints if key.cell_len + cell_len(hints) + 4 <= self.size.width else hints.partition(" · ")[0])
