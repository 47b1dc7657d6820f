"""What a preset or a saved session is, before it is started. A session shows its own curves."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container
from textual.widgets import Static

from engine.core.errors import InputError
from presets import Preset
from sessions.compare.summary import Curve, Summary
from sessions.editing.earlier_runs import load_run_settings
from sessions.formatting.wording import one_line, printable
from sessions.store.session import RunState
from sessions.store.sweep import Sweep
from tui.curves import plot as plots
from tui.curves.plot import CurvePlot
from tui.history import Series
from tui.library.facts import place_of, session_facts, settings_facts
from tui.library.table import FIGURES, Row
from tui.widgets.language import language, say

_FROM_MY_DATA = (
    "Pick a file of your own. Tiller shows the columns that it recognised and the methods that fit them. "
    "You then choose a model and rewards, and see a check before anything trains."
)


class Preview(Container):
    # Why a run could not start stays up until a key is pressed, however the list changes beneath it.
    holds_error = False

    def __init__(self) -> None:
        super().__init__(classes="pane")
        self.text, self._plots = Static(), [CurvePlot(), CurvePlot()]
        self._curves = Container(*self._plots, id="previewed-curves")
        self._shown: object = object()

    def compose(self) -> ComposeResult:
        yield from (self.text, self._curves)

    def show(self, entry: Preset | Row | None) -> None:
        """None stands for the user's own data."""
        about = (entry.run.folder, entry.summaries) if isinstance(entry, Row) else entry
        if self.holds_error or self._shown == (about, language()):
            return
        self._shown, self._curves.display = (about, language()), False
        name = entry.run.name if isinstance(entry, Row) else entry.name if entry else say("New run from my data")
        self.border_title, self.border_subtitle = Text(f"{say('Preview')} · {one_line(name)}"), say("enter sets it up")
        try:
            if not isinstance(entry, Row):
                self.text.update(_preset(entry) if entry else Text(say(_FROM_MY_DATA)))
            elif isinstance(entry.run, Sweep):
                self._show_sweep(entry.run)
            else:
                self._show_session(entry.summaries[0])
        except (InputError, OSError) as error:
            self.show_error(str(error))

    def show_error(self, error: str) -> None:
        self.border_subtitle, self._shown, self._curves.display = "", object(), False
        self.text.update(Text(printable(error), "bold red"))

    def _show_sweep(self, sweep: Sweep) -> None:
        self.border_subtitle = say("enter resumes it · v compares its runs")
        states = {session.folder.name: place_of(session) for session in sweep.sessions}
        self.text.update(_table({say("sweep"): ", ".join(sweep.varied), **states, say("folder"): str(sweep.folder)}))

    def _show_session(self, summary: Summary) -> None:
        self.text.update(_table(session_facts(summary)))
        is_finished = summary.status.state is RunState.FINISHED
        hint = "enter attaches to it · o only looks" if summary.is_live else "enter resumes it · o only looks"
        self.border_subtitle = say("enter opens it") if is_finished else say(hint)
        trained, held_out = summary.training_figure, summary.held_out.figure
        self._curves.display = bool(summary.training)
        _draw(self._plots[0], say(FIGURES.get(trained, trained)), summary.training, summary.step, False)
        title = f"{say('held-out')} {say(FIGURES.get(held_out, held_out))}"
        points = [(point.step, point.value) for point in summary.held_out.points]
        _draw(self._plots[1], title, points, summary.step, held_out in ("pass@1", "accuracy"))


def _draw(plot: CurvePlot, title: str, curve: Curve, last_step: int, is_rate: bool) -> None:
    plot.display = bool(curve)
    plot.show(plots.Curve(title, [Series.of(curve)], is_rate, shows_value=False), plots.Marks(last_step, [], None))


def _preset(preset: Preset) -> RenderableType:
    summary, *details = map(say, preset.description.split("\n\n"))
    facts = settings_facts(load_run_settings(preset.path))
    return Group(Text(printable(summary), "bold"), *(Text(printable(each)) for each in details), Text(), _table(facts))


def _table(facts: dict[str, str]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in facts.items():
        table.add_row(Text(one_line(name)), Text(one_line(value)))
    return table
