"""One curve, with a vertical line at each edit and a dotted one at the step whose groups are held."""

from typing import NamedTuple

from rich.text import Text
from textual.app import RenderResult
from textual_plotext import PlotextPlot

from tui.history import HELD_OUT, Series, title_of
from tui.widgets.language import language, say

WHY_EMPTY = {
    "kl": "KL is measured when method.beta is above 0, or method.track_kl is on.",
    **dict.fromkeys(HELD_OUT, "Evaluation needs held-out rows, and train.eval_every above 0."),
    "evaluated_return": "Evaluation needs train.eval_every above 0.",
}
# A float32 loss that is 0 in exact arithmetic reads as noise of about this size.
_FLAT_RANGE = 1e-6


class Marks(NamedTuple):
    last_step: int
    edits: list[int]
    cursor: int | None


class CurvePlot(PlotextPlot):
    def __init__(self) -> None:
        super().__init__()
        self._key, self._series = "reward", Series()
        self._marks, self._margin = Marks(0, [], None), 0
        self._drawn: object = None

    def show(
        self, key: str, series: Series, last_step: int, edits: list[int], cursor: int | None = None, note: str = ""
    ) -> None:
        marks = Marks(last_step, edits, cursor)
        drawn = (key, id(series), len(series.steps), marks, note, language())
        if drawn != self._drawn:
            self._drawn, self._key, self._series, self._marks = drawn, key, series, marks
            value = f" {_rounded(series.at(marks.cursor or marks.last_step)):.3g}" if series.values else ""
            self.border_title = Text(title_of(key, say) + note + value)
            self.refresh()

    def step_at(self, x: int) -> int:
        return round((x - self._margin) / max(1, self.size.width - self._margin - 1) * self._marks.last_step)

    def render(self) -> RenderResult:
        if not self._series.steps:
            why = WHY_EMPTY.get(self._key) if self._marks.last_step else None
            return Text(say(why) if why else say("Drawn as steps finish."), "dim")
        steps, values = self._series.thinned(max(2, self.size.width))
        values = [_rounded(value) for value in values]
        low, high = min(values), max(values)
        if high - low < _FLAT_RANGE:
            low, high = low - 0.5 * (low != 0), high + (0.5 if high else 1.0)
        end = max(self._marks.last_step, *self._marks.edits, 1)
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
        for step in self._marks.edits:
            plot.vline(step, color="orange")
        if self._marks.cursor:
            rungs = [low + (high - low) * rung / self.size.height for rung in range(self.size.height + 1)]
            plot.scatter([self._marks.cursor] * len(rungs), rungs, marker="┊", color="white")
        plot.plot(steps, values, marker="braille", color="cyan")
        if self._key in HELD_OUT:
            plot.scatter(steps, values, marker="dot", color="cyan")
        return super().render()


def _rounded(value: float) -> float:
    return 0.0 if abs(value) < _FLAT_RANGE else value
