"""The rollouts pane: one group at a time, and the keys that move through groups."""

from rich.cells import cell_len
from rich.text import Text
from textual.binding import Binding
from textual.widget import Widget

from engine.core.records import Group
from sessions.formatting.wording import one_line
from tui.followed_run import FollowedRun
from tui.rollouts.cards import View
from tui.rollouts.contents import card_count
from tui.rollouts.cursor import Cursor
from tui.rollouts.diff import Diff, is_transcription, legend
from tui.rollouts.inspector import Inspector
from tui.rollouts.layouts import layout_for
from tui.rollouts.overview import strip
from tui.rollouts.tokens import TokenView
from tui.widgets.language import language, say


class RolloutsPane(Widget, can_focus=True):
    BINDINGS = [
        Binding("enter", "inspect", "inspect"),
        Binding("i", "tokens", show=False),
        Binding("d", "next_diff", show=False),
        Binding("left", "select(-1)", show=False),
        Binding("right", "select(1)", show=False),
        Binding("up,k", "groups(-1)", show=False),
        Binding("down,j", "groups(1)", show=False),
        Binding("left_square_bracket,pageup", "steps(-1)", show=False),
        Binding("right_square_bracket,pagedown", "steps(1)", show=False),
        Binding("g,home", "first_step", show=False),
        Binding("l,end", "follow", show=False),
    ]

    def __init__(self) -> None:
        super().__init__(classes="pane")
        self._run: FollowedRun | None = None
        self.cursor: Cursor | None = None
        self._drawn: tuple[Group | None, int, bool, View] = (None, 0, True, View())
        self._selected, self._language = 0, ""
        self._chosen_diff: Diff | None = None
        self._kind = layout_for(None)
        # Whether to sum the step up in a line, for want of a pane that does.
        self.has_strip, self._step_drawn = True, list[Group]()

    def show(self, run: FollowedRun | None) -> None:
        if run is not self._run:
            self._run, self.cursor, self._selected = run, Cursor(run) if run else None, 0
            self._chosen_diff, self._language = None, ""
            self._kind = layout_for(run.settings.method if run else None)
        self._redraw()

    def render(self) -> Text:
        group, selected, _, view = self._drawn
        if group is None:
            return Text(say("Each prompt's completions will appear here, side by side.") * self._kind.has_groups, "dim")
        (width, height), groups = self.size, self._step_drawn
        above = [strip(groups, self.cursor.index, width)] if groups and self.cursor else []
        return Text("\n").join(
            [*above, self._kind.draw(self.app.console, group, selected, width, height - len(above), view)]
        )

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

    def action_groups(self, change: int) -> None:
        if self.cursor:
            self.cursor.move_by_groups(change)
        self._redraw()

    def action_steps(self, change: int) -> None:
        if self.cursor:
            self.cursor.move_by_steps(change)
        self._redraw()

    def action_first_step(self) -> None:
        if self.cursor:
            self.cursor.go_to_first_step()
        self._redraw()

    def action_follow(self) -> None:
        if self.cursor:
            self.cursor.follow()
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
        self._drawn, self._language, self._step_drawn = drawn, language(), step
        parts, hints = [say("Held-out" if cursor and cursor.is_held_out else self._kind.title)], ""
        if cursor and group:
            total = self._run.progress.total if cursor.is_held_out and self._run else len(cursor.groups)
            is_tied = len(group.rollouts) > 1 and all(rollout.advantage == 0 for rollout in group.rollouts)
            parts += [
                say("step {step}", step=group.step),
                say("group {group}", group=f"{group.group + 1}/{total}") * self._kind.has_groups,
            ]
            parts += [
                one_line(group.bucket or ""),
                say("tied") if is_tied else "",
                say("following") if cursor.following else say("held"),
            ]
            moves = say("↑↓ group · [ ] step" if self._kind.has_groups else "[ ] step")
            hints = f"←→ {selected + 1}/{card_count(group)} · {moves}"
            hints += f" · {say('i tokens')}" * self._kind.has_groups + f" · {say('+ - pin')}" * bool(
                group.rollouts[0].rewards and self.has_groups
            )
            hints += "" if cursor.following else f" · {say('l follow')}"
        self.border_title = Text(" · ".join(filter(None, parts)))
        self.border_subtitle = self._subtitle(hints, view.diff)
        self.refresh()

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
