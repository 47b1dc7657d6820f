"""One curve, with a vertical line at each edit and a dotted one at the step whose groups are held."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text
from textual.app import RenderResult
from textual_plotext import PlotextPlot

from sessions.store.revisions import Revision
from tui.history import FLAT_RANGE, HELD_OUT, Series
from tui.widgets.language import language, say

WHY_EMPTY = {
    "kl": "KL is measured when method.beta is above 0, or method.track_kl is on.",
    **dict.fromkeys(HELD_OUT, "Evaluation needs held-out rows, and train.eval_every above 0."),
    "evaluated_return": "Evaluation needs train.eval_every above 0.",
}
# As Rich and plotext both take them.
COLOURS = [(0, 175, 215), (255, 135, 0), (95, 215, 95), (215, 95, 215), (215, 215, 0), (255, 95, 95)]
_FAINT = (88, 88, 88)


def coloured(text: str, index: int) -> Text:
    """As a plot's line of that index is."""
    return Text(text, "rgb({},{},{})".format(*COLOURS[index % len(COLOURS)]))


class Marks(NamedTuple):
    last_step: int
    edits: Sequence[int] = ()
    cursor: int | None = None


class Curve(NamedTuple):
    """Several `lines` are told apart by colour. `smoothing` is the share of the steps that a point averages."""

    title: str
    lines: list[Series]
    is_rate: bool = False
    has_dots: bool = False
    smoothing: float = 0.0
    why_empty: str = ""
    # Each line ends in its number, so that they can be told apart without colour too.
    is_numbered: bool = False


class CurvePlot(PlotextPlot):
    def __init__(self) -> None:
        super().__init__()
        self._curve, self._marks, self._margin = Curve("", []), Marks(0), 0
        self._drawn: object = None

    def show(self, curve: Curve, marks: Marks) -> None:
        drawn = (curve._replace(lines=[]), [(id(each), len(each.steps)) for each in curve.lines], marks, language())
        if drawn != self._drawn:
            self._drawn, self._curve, self._marks = drawn, curve, marks
            self.on_resize()
            self.refresh()

    def on_resize(self) -> None:
        """A title that is too long loses its start, and never its figure or the reward that it names."""
        title, room = Text(self._curve.title), (self.size.width or self.app.size.width) - 2
        while title.cell_len > room > 1:
            title = Text(f"…{title.plain[2:]}")
        self.border_title = title

    def step_at(self, x: int) -> int:
        return round((x - self._margin) / max(1, self.size.width - self._margin - 1) * self._marks.last_step)

    def render(self) -> RenderResult:
        curve, marks, points = self._curve, self._marks, max(2, self.size.width)
        raw = {index: each.thinned(points) for index, each in enumerate(curve.lines) if each.steps}
        if not raw:
            why = curve.why_empty if curve.why_empty and marks.last_step else "Drawn as steps finish."
            return Text(say(why), "dim")
        raw = {index: (steps, list(map(rounded, values))) for index, (steps, values) in raw.items()}
        lines = {index: (steps, _smoothed(values, curve.smoothing)) for index, (steps, values) in raw.items()}
        faint = raw if curve.smoothing and len(raw) == 1 else {}
        low, high = axis_range([value for _, values in (faint or lines).values() for value in values], curve.is_rate)
        if len(lines) > 1 and not curve.is_numbered:  # Shares of one whole are read against nothing.
            low = 0.0
        end = max(marks.last_step, *marks.edits, 1)
        plot = self.plt
        plot.clear_figure()
        plot.frame(False)
        plot.xlim(0, end)
        plot.ylim(low, high)
        x_ticks = sorted({0, end // 2, end})
        plot.xticks([*x_ticks], [str(tick) for tick in x_ticks])
        y_ticks = [low, high] if self.size.height < 7 else [low, (low + high) / 2, high]
        labels = [f"{tick:.3g} " for tick in y_ticks]
        self._margin = max(map(len, labels))
        plot.yticks(y_ticks, labels)
        for step in marks.edits:
            plot.vline(step, color="orange")
        if marks.cursor:
            height = max(1, self.size.height)  # It is 0 while the screen is first laid out.
            rungs = [low + (high - low) * rung / height for rung in range(height + 1)]
            plot.scatter([marks.cursor] * len(rungs), rungs, marker="┊", color="white")
        for steps, values in faint.values():
            plot.scatter(steps, values, marker="braille", color=_FAINT)
        for index, (steps, values) in lines.items():
            colour = COLOURS[index % len(COLOURS)] if len(curve.lines) > 1 else "cyan"
            plot.plot(steps, values, marker="braille", color=colour)
            if curve.has_dots:
                plot.scatter(steps, values, marker="dot", color=colour)
        for index, (steps, values) in lines.items() if curve.is_numbered else ():
            plot.scatter(steps[-1:], values[-1:], marker=str((index + 1) % 10), color=COLOURS[index % len(COLOURS)])
        return super().render()


def edited_steps(revisions: list[Revision]) -> list[int]:
    return sorted({revision.first_step for revision in revisions} - {0})


def axis_range(values: list[float], is_rate: bool) -> tuple[float, float]:
    low, high = min(values), max(values)
    if high - low >= FLAT_RANGE:
        return low, high
    return (0.0, 1.0) if is_rate else (low - 0.5 * (low != 0), high + (0.5 if high else 1.0))


def _smoothed(values: list[float], share: float) -> list[float]:
    """A centred mean, so that a rise stays at its step."""
    reach = max(1, round(share * len(values) / 2)) if share else 0
    windows = (values[max(0, at - reach) : at + reach + 1] for at in range(len(values)))
    return [sum(window) / len(window) for window in windows]


def rounded(value: float) -> float:
    return 0.0 if abs(value) < FLAT_RANGE else value
