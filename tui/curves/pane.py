"""As many curves as there is room for, and paging through the rest."""

import math
import time

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Grid

from tui.curves.plot import CurvePlot
from tui.curves.series import History
from tui.followed_run import FollowedRun
from tui.language import say

_PLOT_WIDTH, _PLOT_HEIGHT = 27, 8
_MOST_ACROSS = 3
# Plotting is the costliest thing the app does, and it shares the interpreter with training.
_SECONDS_BETWEEN_DRAWS = 1.0


class CurvesPane(Grid, can_focus=True):
    ALLOW_MAXIMIZE = True
    BINDINGS = [Binding("left", "page(-1)", show=False), Binding("right", "page(1)", show=False)]

    def __init__(self) -> None:
        super().__init__(classes="pane")
        self._plots = [CurvePlot() for _ in range(_MOST_ACROSS**2)]
        self._run: FollowedRun | None = None
        self._no_history = History()
        self._first, self._visible = 0, 1
        self._next_draw = 0.0

    @property
    def _history(self) -> History:
        return self._run.history if self._run else self._no_history

    @property
    def _keys(self) -> list[str]:
        return self._history.curves(self._run.session.settings.method if self._run else None)

    def compose(self) -> ComposeResult:
        yield from self._plots

    def show(self, run: FollowedRun | None) -> None:
        if run is not self._run or not (run and run.is_training) or time.monotonic() >= self._next_draw:
            self._run = run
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
        edits = sorted({revision.first_step for revision in run.session.revisions[1:]}) if run else []
        for index, plot in enumerate(self._plots[: self._visible]):
            key = keys[(self._first + index) % len(keys)]
            plot.show(key, history.series[key], run.steps_done if run else 0, edits)
        hints = [
            say("│ edit") if edits else "",
            f"{say('c next')} ({self._first % len(keys) + 1}/{len(keys)})" if self._visible < len(keys) else "",
        ]
        titles = say("Curves"), " · ".join(filter(None, hints))
        if (self.border_title, self.border_subtitle or "") != titles:
            self.border_title, self.border_subtitle = titles
