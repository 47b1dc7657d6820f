"""Each bucket's usage over time, and its score, probability and success rate, below any per-prompt figures."""

import time
from itertools import chain

from rich.cells import cell_len, set_cell_size
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from engine.core.records import Metrics
from sessions.formatting.wording import number, one_line, pass_at_1_title, sparkline
from tui.buckets.prompts import OUTCOMES, draw_prompts, tokens_saved
from tui.curves.plot import Curve, CurvePlot, Marks, coloured
from tui.followed_run import FollowedRun
from tui.history import Series
from tui.widgets.language import language, say
from tui.widgets.text import fitted

_LEAST_HISTORY, _LEAST_PLOT_HEIGHT, _SECONDS_BETWEEN_PLOTS = 7, 7, 3.0


class TablePane(VerticalScroll):
    """A few lines beside the curves."""

    ALLOW_MAXIMIZE = True

    def __init__(self) -> None:
        super().__init__(classes="pane")
        self._table = Static()

    def compose(self) -> ComposeResult:
        yield self._table

    def set_table(self, title: str, text: Text) -> None:
        if self.border_title != title:
            self.border_title = title
        if text != self._table.content:
            self._table.update(text)
            # An automatic height goes stale when the text changes while the pane is hidden.
            self._table.styles.height = text.plain.count("\n") + 1


class BucketsPane(TablePane):
    def __init__(self) -> None:
        super().__init__()
        self._plot, self._next_plot = CurvePlot(), 0.0
        self._drawn: object = None

    def compose(self) -> ComposeResult:
        yield from (*super().compose(), self._plot)

    def _plot_history(self, run: FollowedRun, step: int | None, is_per_prompt: bool) -> None:
        """Where the table leaves room. Its sparklines are the legend."""
        curve = Curve(say("bucket usage"), list(run.history.usage.values()), is_rate=True, smoothing=0.2)
        if is_per_prompt:
            curve = Curve(say("prompts seen"), [run.history.prompts[key] for key in OUTCOMES if key != "unseen"])
        self._plot.display = len(curve.lines) > 1 and self.size.height - self._table.size.height >= _LEAST_PLOT_HEIGHT
        if self._plot.display and (step or not run.is_training or time.monotonic() >= self._next_plot):
            self._next_plot = time.monotonic() + _SECONDS_BETWEEN_PLOTS
            self._plot.show(curve, Marks(run.steps_done, cursor=step))

    def show(self, run: FollowedRun | None, step: int | None) -> None:
        """As they stood at `step`, or else at the latest."""
        metrics, evaluation = run.figures_at(step) if run else (None, None)
        width = self.scrollable_content_region.width
        # With nothing to show, it leaves the room to the curves.
        self.display = bool(metrics and (metrics.get("buckets") or metrics.get("curriculum")))
        if not (run and metrics and self.display):
            return
        curriculum = metrics.get("curriculum")
        self._plot_history(run, step, bool(curriculum))
        if self._drawn == (drawn := (run, metrics, evaluation, step, width, language())):
            return
        self._drawn = drawn
        lines = draw_prompts(curriculum, width, run.history.prompts) if curriculum else []
        if metrics["buckets"]:
            lines += draw_buckets(metrics["buckets"], (evaluation or {}).get("pass_at_1", {}), width, run.history.usage)
        text = Text("\n", no_wrap=True).join(lines)
        mode = f" · {run.settings.curriculum.mode}" if run.settings.curriculum else ""
        self.set_table(say("Buckets") + (f" · {say('step {step}', step=step)}" if step else "") + mode, text)
        has_passes = evaluation and evaluation.get("success") and "pass@1" in text.plain
        passes = one_line(pass_at_1_title(evaluation)) if evaluation and has_passes else ""
        self.border_subtitle = Text(tokens_saved(curriculum) if curriculum else passes)


def draw_buckets(buckets: Metrics, passed: Metrics, width: int, usage: dict[str, Series]) -> list[Text]:
    """Each bucket's share of the groups over the whole run, on one scale, and then as many figures as fit."""
    total = max(1, sum(bucket["groups"] for bucket in buckets.values()))
    columns = {
        "used": [f"{bucket['groups'] / total:.0%}" for bucket in buckets.values()],
        "score": [number(bucket["score"]) for bucket in buckets.values()],
        "prob": [f"{bucket['probability']:.0%}" for bucket in buckets.values()],
        "succ": [number(bucket["success"]) for bucket in buckets.values()],
        **({"pass@1": [number(passed.get(name)) for name in buckets]} if passed else {}),
    }
    widths = {name: 1 + max(map(cell_len, [say(name), *cells])) for name, cells in columns.items()}
    name_width = max(1, min(max(cell_len(one_line(name)) for name in buckets), width // 3))
    for name in ("pass@1", "score", "prob"):
        if name_width + sum(widths.values()) + _LEAST_HISTORY >= width:
            widths.pop(name, None)
    room = max(0, width - name_width - sum(widths.values()) - 1)
    shares = [usage.get(name, Series()).thinned(room)[1] for name in buckets]
    highest = max(chain(*shares), default=1.0)

    def figures(cells: dict[str, str]) -> str:
        return "".join(" " * (size - cell_len(cells[name])) + cells[name] for name, size in widths.items())

    left = name_width + 1 + room
    title = say("usage over time") if cell_len(say("usage over time")) <= left else say("usage")
    lines = [Text(set_cell_size(title, left) + figures({name: say(name) for name in widths}), "dim")]
    for index, name in enumerate(buckets):
        history = sparkline(shares[index], 0, highest).ljust(room)
        own = figures({key: cells[index] for key, cells in columns.items()})
        lines.append(Text.assemble(fitted(name, name_width), " ", coloured(history, index), own))
    return lines
