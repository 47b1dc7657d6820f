"""The form that a preset opens, to start a run from, and the check that may come first."""

from collections.abc import Callable

from rich.text import Text
from textual.binding import Binding

from engine.core.control import Control
from engine.core.records import Metrics
from engine.settings import Settings
from engine.settings.keys import Document
from engine.settings.loading import validate
from engine.workers.worker import call_in_worker
from sessions.formatting.wording import printable
from sessions.results.checking import check_settings, describe_check
from tui.form.draft import Draft
from tui.form.screen import Form
from tui.widgets.jobs import Job
from tui.widgets.language import say
from tui.widgets.page import Page
from tui.widgets.text import error_text


class NewRunForm(Form):
    BINDINGS = [
        Binding("ctrl+s", "apply", "start", key_display="⏎", priority=True),
        Binding("ctrl+g", "check", "check first", priority=True),
        Binding("ctrl+l", "apply(False)", "for later", priority=True),
    ]
    heading = "New run · {name}"

    def __init__(self, name: str, draft: Draft, make: Callable[[Settings, bool], None], checks_first: bool) -> None:
        """`make` is also told whether to start the run, or only keep it for later."""
        super().__init__(name, draft)
        self._make, self._checks_first = make, checks_first

    def on_mount(self) -> None:
        if self._checks_first:
            self.call_after_refresh(self.action_check)

    def action_apply(self, train: bool = True) -> None:
        if self is self.app.screen and self.is_ready():
            self.dismiss()
            self._make(self.draft.settings(), train)

    def action_check(self) -> None:
        if self.is_ready():
            self.app.push_screen(CheckPage(self.draft.settings()), lambda start: self.action_apply() if start else None)

    def leave(self) -> None:
        """The app keeps the draft, so nothing is lost."""
        self.typed_edit()
        self.dismiss()


class CheckPage(Page[bool]):
    """It ends with whether to start."""

    BINDINGS = [Binding("enter", "dismiss(True)", "start", priority=True)]

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        given = {"document": settings.to_document()}
        self.job: Job[Metrics] = Job(self, lambda control: [call_in_worker(f"{__name__}:check", given, control)])

    def draw(self) -> Text:
        self.frame.border_title, self.frame.border_subtitle = say("Check"), say("↑↓ scroll")
        if not self.job.result:
            waiting = Text(say("Reading the data and the tokenizer…"), "italic")
            return error_text(self.job.error) if self.job.error else waiting
        sections = [Text(f"! {printable(notice)}", "yellow") for notice in self.job.notices]
        for heading, lines in describe_check(self.job.result, say).items():
            texts = [Text(f"! {line.text}", "bold yellow") if line.is_warning else Text(line.text) for line in lines]
            for text in texts:
                text.highlight_regex(r"(?s)⟦.*?⟧", "green")
            sections.append(Text("\n").join([Text(heading, "bold underline"), *texts]))
        return Text("\n\n").join(sections)


def check(document: Document, control: Control) -> Metrics:
    """Called in a process of its own, which keeps MLX out of the screen's."""
    return check_settings(validate(document), control)
