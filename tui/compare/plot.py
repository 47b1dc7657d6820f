"""One figure of every arm. Each line ends in its arm's number, so they can be told apart without colour."""

from rich.text import Text
from textual.app import RenderResult
from textual_plotext import PlotextPlot

from sessions.compare.comparison import Point
from sessions.compare.comparison_table import thinned
from tui.curves.plot import COLOURS, axis_range


class ArmsPlot(PlotextPlot):
    def __init__(self) -> None:
        super().__init__()
        self._curves: list[list[Point]] = []
        self._end, self._is_rate = 1, False

    def show(self, title: str, curves: list[list[Point]], end: int, is_rate: bool) -> None:
        self.border_title = Text(title)
        if (curves, end, is_rate) != (self._curves, self._end, self._is_rate):
            self._curves, self._end, self._is_rate = curves, end, is_rate
            self.refresh()

    def render(self) -> RenderResult:
        lines = {arm: thinned(curve, max(2, self.size.width)) for arm, curve in enumerate(self._curves) if curve}
        if not lines:
            return Text()
        (low, high), end = (
            axis_range([value for _, values in lines.values() for value in values], self._is_rate),
            self._end,
        )
        plot = self.plt
        plot.clear_figure()
        plot.frame(False)
        plot.xlim(0, end)
        plot.ylim(low, high)
        plot.xticks([0, end], ["0", str(end)])
        plot.yticks([low, high], [f"{tick:.3g} " for tick in (low, high)])
        for arm, (steps, values) in lines.items():
            plot.plot(steps, values, marker="braille", color=COLOURS[arm % len(COLOURS)])
        for arm, (steps, values) in lines.items():
            plot.scatter(steps[-1:], values[-1:], marker=str((arm + 1) % 10), color=COLOURS[arm % len(COLOURS)])
        return super().render()
