"""What looks wrong with a run, and why it learned a behaviour: its share by step, and the rewards that paid for it."""

from rich.text import Text
from textual.binding import Binding
from textual.containers import Vertical, VerticalScroll

from sessions.diagnoses import explaining
from sessions.diagnoses.explaining import SENTENCES, Explanation, describe_explanation, explain
from sessions.diagnoses.findings import Finding, Onsets
from sessions.formatting.wording import one_line, printable
from sessions.store.session import Session
from tui.curves.plot import Curve, CurvePlot, Marks, edited_steps
from tui.followed_run import FollowedRun
from tui.history import Series
from tui.widgets.jobs import Job
from tui.widgets.language import say
from tui.widgets.page import Page, arrows
from tui.widgets.text import aligned, error_text


class DiagnosesPage(Page[None]):
    def __init__(self, run: FollowedRun) -> None:
        super().__init__()
        self._run = run
        self.job: Job[list[tuple[int, Finding]]] = Job(self, lambda job: [Onsets().replay(run.session, poll=job.poll)])

    def situation(self) -> object:
        return self._run.findings

    def draw(self) -> Text:
        self.frame.border_title = say("Diagnoses")
        self.frame.border_subtitle = say("train.pause_on pauses the run for any of them")
        now = {finding.name: _described(finding, "", "bold yellow") for finding in self._run.findings}
        earlier = [
            _described(finding, say("At step {step}, but no longer: ", step=step), "bold")
            for step, finding in reversed(self.job.result or [])
            if finding.name not in now
        ]
        phases = [f"{say(name)} {seconds:.2f} s" for name, seconds in self._run.seconds_by_phase.items()]
        timing = [Text(f"{say('time')}: {', '.join(phases)}", "dim")] if phases else []
        return Text("\n\n").join([*(now.values() or [Text(say("Nothing looks wrong now."))]), *earlier, *timing])


def _described(finding: Finding, lead: str, style: str) -> Text:
    problem, evidence, advice = map(printable, finding.sentences(say))
    return Text.assemble((lead + problem, style), (f" {finding.name}\n", "dim"), f"{evidence}\n→ {advice}")


class ExplainPage(Page[str]):
    """With no query, it lists the phrases that grew most. It ends with a query for the completions that match."""

    BINDINGS = [
        Binding("enter", "search", "see the completions", priority=True),
        *arrows("↑↓", "phrase"),
    ]

    def __init__(self, session: Session, query: str = "") -> None:
        super().__init__()
        self._session, self._query, self._plot = session, query.strip(), CurvePlot()
        self.frame = Vertical(self._plot, VerticalScroll(self.text), classes="dialog")
        self.job: Job[list[Explanation]] = Job(self, lambda control: [explain(session, query, control)])

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "move" or not self._query

    def action_search(self) -> None:
        if chosen := self._chosen:
            pattern = chosen.phrase and chosen.phrase.pattern.replace("/", r"\/")
            since = f" step:{chosen.onset.step}-" if chosen.onset else ""
            self.dismiss(f"/{pattern}/ in:completion{since} " if pattern else self._query)

    def draw(self) -> Text:
        self.frame.border_title = Text(f"{say('Why did it learn that?')} · {one_line(self._session.name)}")
        chosen = self._chosen
        self._plot.display = bool(chosen and chosen.example is not None)
        if self.job.error:
            return error_text(self.job.error)
        if chosen is None:
            return Text(say(SENTENCES["no_growth"]) if self.job.is_done else say("Reading every completion…"))
        label = explaining.phrase_label(chosen.phrase, say) if chosen.phrase else one_line(self._query)
        edits = edited_steps(self._session.revisions)
        curve = Curve(say("share with {behaviour}", behaviour=label), [Series.of(chosen.shares.items())], is_rate=True)
        self._plot.show(curve, Marks(max(chosen.counts, default=0), edits, chosen.onset.step if chosen.onset else None))
        legend = [say("┊ took off") if chosen.onset else "", say("│ edit") if edits else ""]
        self.frame.border_subtitle = " · ".join(filter(None, legend))
        *sentences, example = describe_explanation(chosen, say)
        lines = [*(Text(each, "bold") for each in sentences), Text(example)]
        if any(payment.groups for payment in chosen.payments):
            lines += _table(explaining.payment_rows(chosen, say), None)
        if chosen.phrase and (found := self.job.result):
            lines = _table(explaining.phrase_rows(found, say), found.index(chosen), self.app.size.height // 6) + lines
        return Text("\n").join(lines)

    @property
    def _chosen(self) -> Explanation | None:
        found = self.job.result
        return found[self.index % len(found)] if found else None


def _table(rows: list[list[str]], chosen: int | None, most: int | None = None) -> list[Text]:
    heading, *lines = aligned(rows)
    heading.stylize("dim")
    marked = [Text.assemble(("› " if at == chosen else "  ", "bold cyan"), line) for at, line in enumerate(lines)]
    first = max(0, (chosen or 0) + 1 - most) if most else 0
    return [Text("  ") + heading, *marked[first:][:most]]
