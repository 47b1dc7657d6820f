"""As many curves as there is room for, and paging through the rest."""

import math
import time
from collections.abc import Callable

from rich.cells import cell_len
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Grid
from textual.dom import DOMNode
from textual.events import Click

from sessions.formatting.wording import interval, one_line
from sessions.rollouts.rescoring import Rescored, rescore
from sessions.store.revisions import Edit
from tui.curves.plot import WHY_EMPTY, Curve, CurvePlot, Marks, edited_steps, rounded
from tui.followed_run import FollowedRun
from tui.history import EVALUATION, HELD_OUT, RATES, History, Series, title_of
from tui.widgets.jobs import Job
from tui.widgets.language import say
from tui.widgets.text import fitted

_PLOT_WIDTH, _PLOT_HEIGHT = 26, 6
_MOST_ACROSS, _LEAST_FOR_FLAT = 4, 12
_MOVES_ACROSS = 25
_SMOOTHINGS = (0.0, 0.1, 0.3)
# Plotting is the costliest thing the app does, and it shares the interpreter with training.
_SECONDS_BETWEEN_DRAWS = 1.0


class Redrawn:
    """The reward curves as they would read if the latest rewards had scored every step."""

    def __init__(self, owner: DOMNode, run: FollowedRun) -> None:
        self.run, self.version = run, run.revision.reward_version
        self._since = next(each.first_step for each in run.revisions if each.reward_version == self.version)
        older = range(min(self._since - 1, run.steps_done), 0, -1)
        self.job = Job[Rescored](owner, lambda control: rescore(run.session, Edit(), older, control))
        self._made: tuple[object, dict[str, Series]] = (None, {})

    def series(self) -> dict[str, Series]:
        """Evaluations under earlier rewards are left out. Comparing, under `v`, scores those again."""
        stored, means = self.run.history.series, dict(self.job.result.means) if self.job.result else {}
        if (sizes := (len(means), len(stored["reward"].steps), len(stored[EVALUATION].steps))) != self._made[0]:
            made = {"reward": Series.of((step, means[step][1]) for step in sorted(means)), EVALUATION: Series()}
            for key, series in made.items():
                for at, value in zip(stored[key].steps, stored[key].values, strict=True):
                    series.add(int(at), value if at >= self._since else None)
            self._made = sizes, made
        return self._made[1]


class CurvesPane(Grid, can_focus=True):
    ALLOW_MAXIMIZE = True
    BINDINGS = [
        Binding("right", "move(1)", "go through the steps", key_display="←→"),
        Binding("left", "move(-1)", show=False),
        Binding("shift+right,right_square_bracket", "nudge(1)", show=False),
        Binding("shift+left,left_square_bracket", "nudge(-1)", show=False),
        Binding("enter", "screen.focus('RolloutsPane')", show=False),
    ]

    def __init__(self, hold_step: Callable[[int], None]) -> None:
        super().__init__(classes="pane")
        # Not a message: a frame drawn while that was on its way would put the cursor back, and lose the key.
        self._hold_step = hold_step
        self._plots = [CurvePlot() for _ in range(_MOST_ACROSS**2)]
        self._run: FollowedRun | None = None
        self._first, self._visible = 0, 1
        self._next_draw, self._titles = 0.0, ("", "")
        self._cursor: int | None = None
        self._redrawn: Redrawn | None = None
        self._smoothing = 0.0

    @property
    def _history(self) -> History:
        return self._run.history if self._run else History()

    @property
    def _keys(self) -> list[str]:
        """After the first, a curve that is flat or repeats another takes no slot. One with no points comes last."""
        series = self._history.series
        first, *others = self._history.curves(self._run.settings.method if self._run else None)
        keys = [first]
        for key in others:
            # Redrawn, the training reward and the held-out one are no longer what they repeated.
            is_repeat = any(self._history.repeats(key, each) for each in keys) and not self._redrawn
            if not (series[key].is_flat or is_repeat):
                keys.append(key)
        if self._room == (1, 1) and len(series[first].steps) == 1 < len(series[keys[:2][-1]].steps):
            keys[:2] = keys[1::-1]  # The only plot is not given to a single dot.
        return sorted(keys, key=lambda key: not series[key].steps)

    @property
    def _room(self) -> tuple[int, int]:
        """For so many plots across and down."""
        across, down = self.size.width // _PLOT_WIDTH, self.size.height // _PLOT_HEIGHT
        return max(1, min(_MOST_ACROSS, across)), max(1, min(_MOST_ACROSS, down))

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
        is_hidden = self._redrawn and "reward" in self._keys[self._visible :]
        self._first, self._next_draw = self._keys.index("reward") if is_hidden else 0, 0.0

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
            self._hold_step(self._cursor)
            self._draw()

    def on_resize(self) -> None:
        self._draw()

    def _lay_out(self, keys: list[str]) -> None:
        """Curves with no points get only the slots that are left over."""
        columns, rows = self._room
        curves = sum(bool(self._history.series[key].steps) for key in keys if self._run and self._run.steps_done)
        curves = curves or len(keys)
        rows = min(rows, math.ceil(curves / columns))
        columns = min(columns, math.ceil(curves / rows))
        self.styles.grid_size_columns, self.styles.grid_size_rows = columns, rows
        self._visible = min(len(keys), columns * rows)
        for index, plot in enumerate(self._plots):
            plot.display = index < self._visible

    def next_page(self) -> None:
        self._first = (self._first + self._visible) % len(self._keys)
        self._draw()

    def _draw(self) -> None:
        self._next_draw = time.monotonic() + _SECONDS_BETWEEN_DRAWS
        run, history = self._run, self._history
        keys = self._keys
        self._lay_out(keys)
        marks = Marks(run.steps_done, edited_steps(run.revisions), self._cursor) if run else Marks(0)
        redrawn = self._redrawn
        rescored = redrawn.series() if redrawn else {}
        for index, plot in enumerate(self._plots[: self._visible]):
            key = keys[(self._first + index) % len(keys)]
            title, series = title_of(key, say), rescored.get(key, history.series[key])
            if redrawn and key in rescored:
                title += f" (v{redrawn.version})"
            if series.values:
                title = self._with_figure(title, key, series, marks.cursor or marks.last_step)
            smoothing = 0.0 if key in HELD_OUT else self._smoothing
            plot.show(Curve(title, [series], key in RATES, key in HELD_OUT, smoothing, WHY_EMPTY.get(key, "")), marks)
        was_edited = bool(run and run.revision.reward_version > 1 and "reward" in keys)
        every = history.curves(run.settings.method if run else None)
        flat = [key for key in every if key not in keys and history.series[key].is_flat]
        values = ", ".join(f"{title_of(key, say)} {round(history.series[key].values[0], 5):z.3g}" for key in flat)
        hints = [
            say("a smoothed" if self._smoothing else "a smooth"),
            say("r as scored") if redrawn else say("r redraw") if was_edited else "",
            say("│ edit") if marks.edits else "",
            f"{say('c next')} ({self._first % len(keys) + 1}/{len(keys)})" if self._visible < len(keys) else "",
        ]
        subtitle = " · ".join(filter(None, hints))
        if flat and (room := self.size.width - cell_len(subtitle) - 8) > _LEAST_FOR_FLAT:
            subtitle = fitted(f"{say('flat')}: {values}", room).plain.rstrip() + f" · {subtitle}"
        titles = say("Curves") + _time_shares(run), subtitle
        if self._titles != titles:
            self._titles = titles
            self.border_title, self.border_subtitle = map(Text, titles)

    def _with_figure(self, title: str, key: str, series: Series, step: int) -> str:
        """In a narrow plot, pass@1 gives up words to keep its interval."""
        figure = f"{rounded(series.at(step)):.3g}"
        if not (self._run and key == "pass_at_1"):
            return f"{title} {figure}"
        if overall := (self._run.figures_at(step)[1] or {}).get("overall_pass_at_1"):
            figure = interval(overall, ".2f")
        counted = f" ({one_line(self._history.success)})" if self._history.success else ""
        titles = [f"{name} {figure}" for name in (title + counted, f"pass@1{counted}", title, "pass@1")]
        titles.append(titles[-1].replace(", ", ","))
        room = (self.size.width + 1) // self.styles.grid_size_columns - 3
        return next((each for each in titles if cell_len(each) <= room), titles[-1])


def _time_shares(run: FollowedRun | None) -> str:
    phases = run.seconds_by_phase if run else {}
    total, longest_first = sum(phases.values()), sorted(phases, key=phases.__getitem__, reverse=True)
    shares = [f"{say(name)} {phases[name] / total:.0%}" for name in longest_first if phases[name] >= total / 200]
    return f" · {say('time')}: {', '.join(shares)}" if shares else ""
