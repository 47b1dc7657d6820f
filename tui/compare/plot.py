"""One figure of every arm. Each line ends in its arm's number, so they can be told apart without colour."""

from rich.text import Text
from textual.app import RenderResult
from textual_plotext import PlotextPlot

from sessions.analysis.comparison import Point
from sessions.analysis.comparison_table import thinned

# As Rich and plotext both take them.
COLOURS = [(0, 175, 215), (255, 135, 0), (95, 215, 95), (215, 95, 215), (215, 215, 0), (255, 95, 95)]


class ArmsPlot(PlotextPlot):
    def __init__(self) -> None:
        super().__init__()
        self._curves: list[list[Point]] = []

    def show(self, title: str, curves: list[list[Point]]) -> None:
        self.border_title = Text(title)
        if curves != self._curves:
            self._curves = curves
            self.refresh()

    def render(self) -> RenderResult:
        lines = {arm: thinned(curve, max(2, self.size.width)) for arm, curve in enumerate(self._curves) if curve}
        if not lines:
            return Text()
        low, high = (pick(pick(values) for _, values in lines.values()) for pick in (min, max))
        high, end = high if high > low else low + 1, max(1, *(curve[-1].step for curve in self._curves if curve))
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
