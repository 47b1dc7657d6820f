"""Each bucket's usage, score, probability and success rate."""

from rich.cells import cell_len, set_cell_size
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from engine.core.records import Metrics
from sessions.analysis.wording import number, one_line
from tui.followed_run import FollowedRun
from tui.widgets.language import say

_HEADINGS = " used score  prob  succ"
_WIDE_HEADING = " pass@1"
_EIGHTHS = " ▏▎▍▌▋▊▉"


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
    def show(self, run: FollowedRun | None) -> None:
        metrics = run.last_metrics if run else None
        settings = run.settings if run else None
        # Data with no buckets leaves the room to the curves.
        self.display = bool(metrics.get("buckets")) if metrics else not settings or settings.method.needs.model
        if run and metrics and self.display:
            passed = run.last_evaluation.get("pass_at_1", {}) if run.last_evaluation else {}
            text = draw_buckets(metrics["buckets"], passed, self.scrollable_content_region.width)
        else:
            text = Text(say("The bandit's choices."), "dim")
        mode = f" · {settings.curriculum.mode}" if settings and settings.curriculum else ""
        self.set_table(say("Buckets") + mode, text)


def draw_buckets(buckets: Metrics, passed: Metrics, width: int) -> Text:
    names = {name: one_line(name) for name in buckets}
    name_width = max(1, min(max(map(cell_len, names.values())), width - len(_HEADINGS)))
    is_wide = bool(passed) and width - name_width - len(_HEADINGS + _WIDE_HEADING) > 5
    headings = say(_HEADINGS) + _WIDE_HEADING * is_wide
    bar_width = max(0, width - name_width - cell_len(headings))
    counts = [bucket["groups"] for bucket in buckets.values()]
    lines = [Text(" " * (name_width + bar_width) + headings, "dim")]
    for name, bucket in buckets.items():
        figures = f"{bucket['groups'] / max(1, sum(counts)):5.0%}{bucket['score']:6.2f}{bucket['probability']:6.0%}"
        figures += f"{number(bucket['success']):>6}" + (f"{number(passed.get(name)):>7}" if is_wide else "")
        used = bar(bucket["groups"] / max(1, *counts), bar_width)
        lines.append(Text.assemble(set_cell_size(names[name], name_width), (used, "cyan"), figures))
    return Text("\n", no_wrap=True).join(lines)


def bar(share: float, width: int) -> str:
    full, eighths = divmod(round(share * max(0, width - 1) * 8), 8)
    return set_cell_size(f" {'█' * full}{_EIGHTHS[eighths]}", width)
