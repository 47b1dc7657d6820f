"""Why did it learn that? The share of a behaviour by step, and the rewards that paid for it."""

from rich.text import Text
from textual.binding import Binding
from textual.containers import Vertical, VerticalScroll

from sessions.diagnoses.explaining import (
    SENTENCES,
    Explanation,
    describe_explanation,
    explain,
    payment_rows,
    phrase_label,
    phrase_rows,
)
from sessions.formatting.wording import one_line, printable
from sessions.store.session import Session
from tui.curves.plot import Curve, CurvePlot, Marks
from tui.history import Series
from tui.widgets.columns import aligned
from tui.widgets.jobs import Job
from tui.widgets.language import say
from tui.widgets.page import Page


class ExplainPage(Page[str]):
    """With no query, it lists the phrases that grew most. It ends with a query for the completions that match."""

    BINDINGS = [
        Binding("enter", "search", "see the completions", priority=True),
        Binding("down", "move(1)", "phrase", key_display="↑↓", priority=True),
        Binding("up", "move(-1)", show=False, priority=True),
    ]

    def __init__(self, session: Session, query: str = "") -> None:
        super().__init__()
        self._session, self._query, self._index, self._plot = session, query.strip(), 0, CurvePlot()
        self.frame = Vertical(self._plot, VerticalScroll(self.text), classes="dialog")
        self._job = Job[list[Explanation]](self, lambda control: [explain(session, query, control)])

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "move" or not self._query

    def action_move(self, change: int) -> None:
        self._index += change
        self.catch_up()

    def action_search(self) -> None:
        if chosen := self._chosen:
            pattern = chosen.phrase and chosen.phrase.pattern.replace("/", r"\/")
            since = f" step:{chosen.onset.step}-" if chosen.onset else ""
            self.dismiss(f"/{pattern}/ in:completion{since} " if pattern else self._query)

    def situation(self) -> object:
        return self._job.is_done, self._index

    def draw(self) -> Text:
        self.frame.border_title = Text(f"{say('Why did it learn that?')} · {one_line(self._session.name)}")
        chosen = self._chosen
        self._plot.display = bool(chosen and chosen.example is not None)
        if self._job.error:
            return Text(printable(self._job.error), "bold red")
        if chosen is None:
            return Text(say(SENTENCES["no_growth"]) if self._job.is_done else say("Reading every completion…"))
        label = phrase_label(chosen.phrase, say) if chosen.phrase else one_line(self._query)
        edits = sorted({revision.first_step for revision in self._session.revisions} - {0})
        curve = Curve(say("share with {behaviour}", behaviour=label), [Series.of(chosen.shares.items())], is_rate=True)
        self._plot.show(
            curve._replace(shows_value=False),
            Marks(max(chosen.counts, default=0), edits, chosen.onset.step if chosen.onset else None),
        )
        self.frame.border_subtitle = " · ".join(
            [say("┊ took off")] * bool(chosen.onset) + [say("│ edit")] * bool(edits)
        )
        *sentences, example = map(Text, describe_explanation(chosen, say))
        lines = [*(each.copy() for each in sentences), example]
        for line in lines[:-1]:
            line.stylize("bold")
        if any(payment.groups for payment in chosen.payments):
            lines += _table(payment_rows(chosen, say), None)
        if chosen.phrase:
            lines = [
                *_table(
                    phrase_rows(self._job.items[0], say), self._job.items[0].index(chosen), self.app.size.height // 6
                ),
                *lines,
            ]
        return Text("\n").join(lines)

    @property
    def _chosen(self) -> Explanation | None:
        found = self._job.items[0] if self._job.items else []
        return found[self._index % len(found)] if found else None


def _table(rows: list[list[str]], chosen: int | None, most: int | None = None) -> list[Text]:
    heading, *lines = aligned(rows)
    heading.stylize("dim")
    marked = [Text.assemble(("› " if at == chosen else "  ", "bold cyan"), line) for at, line in enumerate(lines)]
    first = max(0, (chosen or 0) + 1 - most) if most else 0
    return [Text("  ") + heading, *marked[first:][:most]]
