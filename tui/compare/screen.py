"""A table with a column for each arm, above their curves. It follows runs that are still training."""

from rich.color import Color
from rich.console import Group
from rich.style import Style
from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widgets import Static

from sessions.compare.comparison import (
    HELD_OUT,
    PASS_AT_1,
    TRAINING,
    Arm,
    Name,
    compare,
    curve_names,
    is_rate,
    last_step_of,
    title_of,
)
from sessions.compare.comparison_table import caveat_lines, comparison_rows
from sessions.formatting.wording import one_line, printable
from sessions.store.session import Session
from tui.compare.plot import ArmsPlot
from tui.curves.plot import COLOURS
from tui.widgets.jobs import SECONDS_BETWEEN_LOOKS, Job
from tui.widgets.language import KeyHints, language, say
from tui.widgets.modal import Modal
from tui.widgets.pacing import repeat

_SECONDS_BETWEEN_READS = 3.0
_PLOT_WIDTH, _MOST_PLOTS = 25, 6
_ARM_WIDTH, _NAMES_WIDTH = 19, 17


class CompareScreen(Modal[None]):
    BINDINGS = [
        Binding("escape,v,q", "dismiss", "close"),
        Binding("c", "next_curves", "next curves"),
        Binding("right", "shift(1)", "more arms", key_display="←→", priority=True),
        Binding("left", "shift(-1)", show=False, priority=True),
    ]

    def __init__(self, sessions: list[Session]) -> None:
        super().__init__()
        self._sessions, self._arms = sessions, list[Arm]()
        self._read_at: object = None
        self._shown: object = None
        self._job: Job[list[Arm]] | None = None
        self._first_curve = self._first_arm = 0
        self._table, self._plots = Static(), [ArmsPlot() for _ in range(_MOST_PLOTS)]

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield VerticalScroll(self._table)
            yield Horizontal(*self._plots)
        yield KeyHints()

    def on_mount(self) -> None:
        repeat(self, _SECONDS_BETWEEN_READS, self.catch_up)
        repeat(self, SECONDS_BETWEEN_LOOKS, self._look)
        self.catch_up()

    def on_resize(self) -> None:
        self._draw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "shift" or len(self._arms) > self._arms_across

    def action_next_curves(self) -> None:
        self._first_curve += self._plots_across
        self._draw()

    def action_shift(self, change: int) -> None:
        self._first_arm = max(0, min(self._first_arm + change, len(self._arms) - self._arms_across))
        self._draw()

    def catch_up(self) -> None:
        """In the background, since other versions' completions are scored again."""
        logs = [log for session in self._sessions for log in (session.journal, session.metrics, session.evaluations)]
        if (self._job is None or self._job.is_done) and (sizes := [log.size() for log in logs]) != self._read_at:
            self._read_at, self._job = sizes, Job(self, lambda control: [compare(self._sessions, None, control)])
        self._look()

    def _look(self) -> None:
        job = self._job
        if job and self._shown != (shown := (job, job.is_done, language())):
            self._shown = shown
            if job.is_done:
                self._arms = job.items[0] if job.items else []
            if not self._arms:
                self._table.update(
                    Text(printable(job.error), "bold red") if job.error else Text(say("Reading the runs…"))
                )
            self._draw()

    @property
    def _plots_across(self) -> int:
        return max(1, min(_MOST_PLOTS, (self.app.size.width - 4) // _PLOT_WIDTH))

    @property
    def _arms_across(self) -> int:
        return max(1, (self.app.size.width - 5 - _NAMES_WIDTH) // _ARM_WIDTH)

    def _draw(self) -> None:
        arms, dialog = self._arms, self.query_one(".dialog")
        names = curve_names(arms, HELD_OUT, PASS_AT_1, TRAINING)
        for index, plot in enumerate(self._plots):
            plot.display = index < min(self._plots_across, len(names))
            if plot.display:
                name = names[(self._first_curve + index) % len(names)]
                plot.show(
                    one_line(_titled(name)),
                    [arm.curves.get(name, []) for arm in arms],
                    last_step_of(arms),
                    is_rate(name),
                )
        dialog.border_title = say("Compare")
        if arms:
            self._table.update(Group(self._as_table(), *(Text(line, "yellow") for line in caveat_lines(arms, say))))
            dialog.border_subtitle = say("first → last, ± over seeds")
        self.refresh_bindings()

    def _as_table(self) -> Table:
        shown = range(len(self._arms))[self._first_arm : self._first_arm + self._arms_across]
        table = Table("", box=None, padding=(0, 1, 0, 0))
        for index in shown:
            style = Style(color=Color.from_rgb(*COLOURS[index % len(COLOURS)]), bold=True)
            table.add_column(Text(f"{index + 1} {one_line(self._arms[index].label)}", style), overflow="fold")
        for title, *cells in comparison_rows(self._arms, _titled, say):
            table.add_row(Text(say(title), "dim"), *(Text(cells[index]) for index in shown))
        return table


def _titled(name: Name) -> str:
    kind, _, figure = title_of(name).partition(" ")
    return f"{say(kind)} {say(figure) if kind in (HELD_OUT, TRAINING) else figure}"
