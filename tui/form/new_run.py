"""The form that a new run starts from, and the check of its rows that may come first."""

import re
from collections.abc import Callable

from rich.text import Text
from textual.binding import Binding

from engine.core.control import Control
from engine.core.records import Metrics
from engine.settings import Settings
from engine.settings.keys import Document, differences
from engine.settings.loading import validate
from sessions.formatting.wording import printable
from sessions.results.checking import check_settings, describe_check
from tui.form.draft import Draft, spelled
from tui.form.sampling import Decision, SamplePage
from tui.form.screen import Form
from tui.shell.open_runs import NewRun
from tui.widgets.jobs import Job, job_in_worker
from tui.widgets.language import say
from tui.widgets.page import Page
from tui.widgets.text import check_lines, error_text

_ALTERS_THE_SAMPLES = re.compile(r"(model|data|rewards|environment)\.|method\.(max_completion_length|temperature)")


class NewRunForm(Form):
    BINDINGS = [
        Binding("ctrl+s", "apply", "start", key_display="⏎", priority=True),
        Binding("ctrl+g", "check", "check first", priority=True),
        Binding("ctrl+l", "apply(False)", "for later", priority=True),
    ]
    heading = "New run · {name}"

    def __init__(self, name: str, draft: Draft, make: Callable[[NewRun, bool], None], is_proven: bool) -> None:
        """`make` is also told whether to start the run. One that `is_proven` learns as it is, and is not sampled."""
        super().__init__(name, draft)
        self._name_of_run, self._make, self._is_proven = name, make, is_proven

    def action_apply(self, train: bool = True) -> None:
        if self is not self.app.screen or not self.is_ready():
            return
        settings = self.draft.settings()
        is_altered = any(_ALTERS_THE_SAMPLES.match(key) for key in differences(self.draft.start, settings))
        if train and settings.method.scores_samples and (is_altered or not self._is_proven):
            self.app.push_screen(SamplePage(settings), self._decide)
        else:
            self._finish(train)

    def _decide(self, decision: Decision | None) -> None:
        if decision and decision.changes:
            for key, value in decision.changes.items():
                self.draft.type(key, spelled(value))
            self._go_to(self.key)
            self.action_apply()
        elif decision:
            self._finish(train=True, sft_first=decision.sft_first)

    def _finish(self, train: bool, sft_first: bool = False) -> None:
        self.dismiss()
        self._make(NewRun(self._name_of_run, self.draft.settings(), self.draft.take_name(), sft_first=sft_first), train)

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
        self.job: Job[Metrics] = job_in_worker(self, check, document=settings.to_document())

    def draw(self) -> Text:
        self.frame.border_title, self.frame.border_subtitle = say("Check"), say("↑↓ scroll")
        if not self.job.result:
            waiting = Text(say("Reading the data and the tokenizer…"), "italic")
            return error_text(self.job.error) if self.job.error else waiting
        sections = [Text(f"! {printable(notice)}", "yellow") for notice in self.job.notices]
        for heading, lines in describe_check(self.job.result, say).items():
            sections.append(Text("\n").join([Text(heading, "bold underline"), check_lines(lines)]))
        return Text("\n\n").join(sections)


def check(document: Document, control: Control) -> Metrics:
    return check_settings(validate(document), control)
