"""A table with a column for each arm, above their curves. It follows runs that are still training."""

from rich.color import Color
from rich.console import Group, RenderableType
from rich.style import Style
from rich.table import Table
from rich.text import Text
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll

from sessions.compare import comparison
from sessions.compare.comparison import HELD_OUT, PASS_AT_1, TRAINING, Arm, Name, caveat_lines, comparison_rows
from sessions.formatting.wording import one_line
from sessions.store.session import Session
from tui.curves.plot import COLOURS, Curve, CurvePlot, Marks
from tui.history import Series
from tui.widgets.jobs import Job
from tui.widgets.language import say
from tui.widgets.pacing import repeat
from tui.widgets.page import Page, arrows
from tui.widgets.text import error_text

_SECONDS_BETWEEN_READS = 3.0
_PLOT_WIDTH, _MOST_PLOTS = 25, 6
_ARM_WIDTH, _NAMES_WIDTH = 19, 17


class CompareScreen(Page[None]):
    BINDINGS = [
        Binding("escape,v,q", "dismiss", "close"),
        Binding("c", "next_curves", "next curves"),
        *arrows("←→", "more arms"),
    ]
    is_about_the_run = False

    def __init__(self, sessions: list[Session]) -> None:
        super().__init__()
        self._sessions, self._arms, self._sizes_read = sessions, list[Arm](), list[int]()
        self._first_curve, self._plots = 0, [CurvePlot() for _ in range(_MOST_PLOTS)]
        self.frame = Vertical(VerticalScroll(self.text), Horizontal(*self._plots), classes="dialog")

    def on_mount(self) -> None:
        repeat(self, _SECONDS_BETWEEN_READS, self._read)
        self._read()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "move" or len(self._arms) > self._arms_across

    def action_next_curves(self) -> None:
        self._first_curve += self._plots_across

    def action_move(self, change: int) -> None:
        self.index = max(0, min(self.index + change, len(self._arms) - self._arms_across))

    def situation(self) -> object:
        return self._first_curve

    def _read(self) -> None:
        """In the background, since other versions' completions are scored again."""
        logs = [log for session in self._sessions for log in (session.journal, session.metrics, session.evaluations)]
        if (self.job is None or self.job.is_done) and (sizes := [log.size() for log in logs]) != self._sizes_read:
            self._sizes_read = sizes
            self.job = Job(self, lambda control: [comparison.compare(self._sessions, None, control)])

    @property
    def _plots_across(self) -> int:
        return max(1, min(_MOST_PLOTS, (self.app.size.width - 4) // _PLOT_WIDTH))

    @property
    def _arms_across(self) -> int:
        return max(1, (self.app.size.width - 5 - _NAMES_WIDTH) // _ARM_WIDTH)

    def draw(self) -> RenderableType:
        if self.job and self.job.is_done:
            self._arms = self.job.result or []
        arms, self.frame.border_title = self._arms, say("Compare")
        names = comparison.curve_names(arms, HELD_OUT, PASS_AT_1, TRAINING)
        for index, plot in enumerate(self._plots):
            plot.display = index < min(self._plots_across, len(names))
            if plot.display:
                name = names[(self._first_curve + index) % len(names)]
                lines = [Series.of((point.step, point.mean) for point in arm.curves.get(name, [])) for arm in arms]
                curve = Curve(one_line(_titled(name)), lines, comparison.is_rate(name), is_numbered=True)
                plot.show(curve, Marks(comparison.last_step_of(arms)))
        self.refresh_bindings()
        if not arms:
            return error_text(self.job.error) if self.job and self.job.error else Text(say("Reading the runs…"))
        self.frame.border_subtitle = say("first → last, ± over seeds")
        remarks = list(map(Text, comparison.remark_lines(arms, say)))
        caveats = [Text(line, "yellow") for line in caveat_lines(arms, say)]
        # A long table would hide the one difference of two arms.
        above = int(len(arms) == 2 and arms[1].difference is not None)
        return Group(*remarks[:above], self._as_table(), *remarks[above:], *caveats)

    def _as_table(self) -> Table:
        shown = range(len(self._arms))[self.index : self.index + self._arms_across]
        table = Table("", box=None, padding=(0, 1, 0, 0))
        for index in shown:
            style = Style(color=Color.from_rgb(*COLOURS[index % len(COLOURS)]), bold=True)
            table.add_column(Text(f"{index + 1} {one_line(self._arms[index].label)}", style), overflow="fold")
        for title, *cells in comparison_rows(self._arms, _titled, say):
            table.add_row(Text(say(title), "dim"), *(Text(cells[index]) for index in shown))
        return table


def _titled(name: Name) -> str:
    kind, _, figure = comparison.title_of(name).partition(" ")
    return f"{say(kind)} {say(figure) if kind in (HELD_OUT, TRAINING) else figure}"
