"""As many curves as there is room for, and paging through the rest."""

import math
import time
from dataclasses import dataclass

from rich.cells import cell_len
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Grid
from textual.events import Click
from textual.message import Message

from sessions.formatting.wording import one_line
from tui.curves.plot import WHY_EMPTY, Curve, CurvePlot, Marks
from tui.curves.redrawn import Redrawn
from tui.followed_run import FollowedRun
from tui.history import HELD_OUT, RATES, History, title_of
from tui.widgets.columns import fitted
from tui.widgets.language import say

_PLOT_WIDTH, _PLOT_HEIGHT = 27, 8
_MOST_ACROSS, _LEAST_FOR_FLAT = 4, 12
_MOVES_ACROSS = 25
_SMOOTHINGS = (0.0, 0.1, 0.3)
# Plotting is the costliest thing the app does, and it shares the interpreter with training.
_SECONDS_BETWEEN_DRAWS = 1.0


class CurvesPane(Grid, can_focus=True):
    ALLOW_MAXIMIZE = True
    BINDINGS = [
        Binding("right", "move(1)", "go through the steps", key_display="←→"),
        Binding("left", "move(-1)", show=False),
        Binding("shift+right,right_square_bracket", "nudge(1)", show=False),
        Binding("shift+left,left_square_bracket", "nudge(-1)", show=False),
        Binding("enter", "screen.focus('RolloutsPane')", show=False),
    ]

    @dataclass
    class CursorMoved(Message):
        step: int

    def __init__(self) -> None:
        super().__init__(classes="pane")
        self._plots = [CurvePlot() for _ in range(_MOST_ACROSS**2)]
        self._run: FollowedRun | None = None
        self._no_history = History()
        self._first, self._visible = 0, 1
        self._next_draw, self._titles = 0.0, ("", "")
        self._cursor: int | None = None
        self._redrawn: Redrawn | None = None
        self._smoothing = 0.0

    @property
    def _history(self) -> History:
        return self._run.history if self._run else self._no_history

    @property
    def _keys(self) -> list[str]:
        """A flat curve takes no slot. One with no points yet comes last."""
        history = self._history
        keys = history.curves(self._run.settings.method if self._run else None)
        moving = [key for key in keys if not history.series[key].is_flat]
        return sorted(moving, key=lambda key: not history.series[key].steps) or keys[:1]

    def compose(self) -> ComposeResult:
        yield from self._plots

    def show(self, run: FollowedRun | None, cursor: int | None = None) -> None:
        has_moved = run is not self._run or cursor != self._cursor
        self._run, self._cursor = run, cursor
        if (redrawn := self._redrawn) and (redrawn.run is not run or redrawn.version != run.revision.reward_version):
            self.toggle_redrawn()
            if redrawn.run is run:
                self.toggle_redrawn()
        if has_moved or not (run and run.is_training) or time.monotonic() >= self._next_draw:
            self._draw()

    @property
    def redraw_error(self) -> str:
        return self._redrawn.job.error if self._redrawn else ""

    def toggle_redrawn(self) -> None:
        if self._redrawn:
            self._redrawn.job.cancel()
        self._redrawn = Redrawn(self, self._run) if self._run and not self._redrawn else None
        self._first, self._next_draw = 0, 0.0

    def next_smoothing(self) -> None:
        self._smoothing = _SMOOTHINGS[(_SMOOTHINGS.index(self._smoothing) + 1) % len(_SMOOTHINGS)]
        self._draw()

    def on_click(self, event: Click) -> None:
        if isinstance(event.widget, CurvePlot):
            self._go_to(event.widget.step_at(event.screen_x - event.widget.content_region.x))

    def action_move(self, change: int) -> None:
        self.action_nudge(change * max(1, (self._run.steps_done if self._run else 0) // _MOVES_ACROSS))

    def action_nudge(self, change: int) -> None:
        self._go_to((self._cursor or (self._run.steps_done if self._run else 0)) + change)

    def _go_to(self, step: int) -> None:
        if self._run and self._run.steps_done:
            self._cursor = max(1, min(step, self._run.steps_done))
            self.post_message(self.CursorMoved(self._cursor))
            self._draw()

    def on_resize(self) -> None:
        self._draw()

    def _lay_out(self, curves: int) -> None:
        columns = max(1, min(_MOST_ACROSS, self.size.width // _PLOT_WIDTH))
        rows = max(1, min(_MOST_ACROSS, self.size.height // _PLOT_HEIGHT, math.ceil(curves / columns)))
        self.styles.grid_size_columns, self.styles.grid_size_rows = columns, rows
        self._visible = min(curves, columns * rows)
        for index, plot in enumerate(self._plots):
            plot.display = index < self._visible

    def action_page(self, change: int) -> None:
        self._first = (self._first + change * self._visible) % len(self._keys)
        self._draw()

    def _draw(self) -> None:
        self._next_draw = time.monotonic() + _SECONDS_BETWEEN_DRAWS
        run, history = self._run, self._history
        keys = self._keys
        self._lay_out(len(keys))
        edits = sorted({revision.first_step for revision in run.revisions} - {0}) if run else []
        last_step, redrawn = run.steps_done if run else 0, self._redrawn
        rescored, note = (redrawn.series(), f" (v{redrawn.version})") if redrawn else ({}, "")
        for index, plot in enumerate(self._plots[: self._visible]):
            key = keys[(self._first + index) % len(keys)]
            lines = [rescored.get(key, history.series[key])]
            title = title_of(key, say) + f" ({one_line(history.success)})" * (
                key == "pass_at_1" and bool(history.success)
            )
            smoothing = 0.0 if key in HELD_OUT else self._smoothing
            curve = Curve(
                title + note * (key in rescored),
                lines,
                key in RATES,
                key in HELD_OUT,
                smoothing,
                WHY_EMPTY.get(key, ""),
            )
            plot.show(curve, Marks(last_step, edits, self._cursor))
        was_edited = bool(run and run.revision.reward_version > 1 and "reward" in keys)
        flat = [key for key in history.curves(run.settings.method if run else None) if key not in keys]
        values = ", ".join(f"{title_of(key, say)} {round(history.series[key].values[0], 5):z.3g}" for key in flat)
        hints = [
            say("a smoothed" if self._smoothing else "a smooth"),
            say("r as scored") if redrawn else say("r redraw") * was_edited,
            say("│ edit") if edits else "",
            f"{say('c next')} ({self._first % len(keys) + 1}/{len(keys)})" if self._visible < len(keys) else "",
        ]
        subtitle = " · ".join(filter(None, hints))
        if flat and (room := self.size.width - cell_len(subtitle) - 8) > _LEAST_FOR_FLAT:
            subtitle = fitted(f"{say('flat')}: {values}", room).plain.rstrip() + f" · {subtitle}"
        titles = say("Curves") + _time_shares(run), subtitle
        if self._titles != titles:
            self._titles = titles
            self.border_title, self.border_subtitle = map(Text, titles)


def _time_shares(run: FollowedRun | None) -> str:
    phases = run.seconds_by_phase if run else {}
    total, longest_first = sum(phases.values()), sorted(phases, key=phases.__getitem__, reverse=True)
    shares = [f"{say(name)} {phases[name] / total:.0%}" for name in longest_first if phases[name] >= total / 200]
    return f" · {say('time')}: {', '.join(shares)}" if shares else ""
