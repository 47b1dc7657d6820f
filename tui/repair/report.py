"""Is it really better? The run's report, which can be saved as a page."""

from functools import partial
from pathlib import Path

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.binding import Binding

from engine.core.control import Control
from engine.core.records import Metrics
from sessions.formatting.wording import one_line, printable
from sessions.report.building import build_report
from sessions.report.page import as_page, new_page
from sessions.report.sections import Examples, Section, sections_of, title_of
from sessions.results.evaluating import Trial
from sessions.store.session import Session
from tui.widgets.asking import AskForText
from tui.widgets.jobs import Job, job_in_worker
from tui.widgets.language import say
from tui.widgets.page import Page
from tui.widgets.text import error_text

_STYLES = {"good": "bold green", "bad": "bold red", "plain": "bold"}


class ReportPage(Page[None]):
    BINDINGS = [
        Binding("s", "save", "save as a page"),
        Binding("d", "choose('data')", "other rows"),
        Binding("p", "choose('prompts')", "your prompts"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._saved, self._files = session, "", {"data": "", "prompts": ""}
        self.job: Job[Metrics] = self._start()

    def situation(self) -> object:
        return self.job.progress, self._saved

    def action_save(self) -> None:
        def save(report: Metrics, typed: str) -> None:
            with new_page(target := Path(typed).expanduser().absolute()) as file:
                file.write(as_page(report, self._session))
            self._saved = say("Exported to {path}.", path=target)
            self.frame.scroll_home(animate=False)

        if report := self.job.result:
            suggested = f"{self._session.folder.name}-report.html"
            self.app.push_screen(AskForText(say("Export to"), suggested, partial(save, report)))

    def action_choose(self, which: str) -> None:
        def take(typed: str) -> None:
            self._files[which], self._saved = typed, ""
            self.job.cancel()
            self.job = self._start()

        title = say("A file of rows to evaluate on" if which == "data" else "A file of your own prompts")
        self.app.push_screen(AskForText(title, self._files[which], take))

    def _start(self) -> Job[Metrics]:
        return job_in_worker(self, report_on, folder=self._session.folder, **self._files)

    def draw(self) -> RenderableType:
        job, report = self.job, self.job.result
        self.frame.border_title = Text(one_line(title_of(report, say)) if report else say("Report"))
        self.frame.border_subtitle = say("↑↓ scroll") if report else ""
        if job.error:
            return error_text(job.error)
        if not report:
            activity, done, total = job.progress.activity, job.progress.done, job.progress.total
            doing = one_line(say(activity)) + (f" {done}/{total}" if total else "")
            return Text.assemble(
                say("Measuring each model. What is measured is kept for the next time."), "\n", (doing, "italic")
            )
        sections = sections_of(report, say).values()
        parts: list[RenderableType] = [Text(printable(notice), "yellow") for notice in dict.fromkeys(job.notices)]
        parts += [Text(printable(self._saved), "bold green")] if self._saved else []
        parts += [_answered(section) for section in sections]
        for section in sections:
            parts += _evidence(section)
        return Group(*parts)


def _answered(section: Section) -> Text:
    return Text.assemble((f"{section.question}\n", "cyan"), (printable(section.answer), _STYLES[section.tone]))


def _evidence(section: Section) -> list[RenderableType]:
    parts: list[RenderableType] = [Text(printable(note)) for note in section.notes]
    for heading, *rows in section.tables:
        parts += [Text(), _table(heading, rows)]
    for examples in section.examples:
        parts += [Text(f"\n{examples.title}", "bold"), _side_by_side(examples)]
    return [Text(f"\n{section.question}", "bold underline"), *parts] if parts else []


def _side_by_side(examples: Examples) -> Table:
    rows = [[row["prompt"], row["before"], row["after"]] for row in examples.rows]
    return _table([say("prompt"), say("before"), say("after")], rows, ratio=1)


def _table(heading: list[str], rows: list[list[str]], ratio: int | None = None) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim", expand=bool(ratio), leading=ratio or 0)
    for title in heading:
        table.add_column(Text(printable(title)), overflow="fold", ratio=ratio)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def report_on(folder: str, data: str, prompts: str, control: Control) -> Metrics:
    own = Path(prompts).expanduser() if prompts else None
    return build_report(Session(Path(folder)), control, trial=Trial(data or None), prompts=own)
