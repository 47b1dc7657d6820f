"""The report of `tiller check`, before a start. It is made in another process, which keeps MLX out of the screen's."""

import json
from collections.abc import Iterator

from rich.text import Text
from textual.binding import Binding

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import Metrics
from engine.settings import Settings
from presets import with_bundled_paths
from sessions.formatting.wording import printable
from sessions.results.checking import describe_check
from tui.widgets.children import last_json_of
from tui.widgets.jobs import Job
from tui.widgets.language import say
from tui.widgets.page import Page


class CheckPage(Page[bool]):
    """It ends with whether to start."""

    BINDINGS = [Binding("enter", "dismiss(True)", "start", priority=True)]

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._job = Job(self, lambda control: _report(settings, control))

    def situation(self) -> object:
        return self._job.is_done

    def draw(self) -> Text:
        self.frame.border_title, self.frame.border_subtitle = say("Check"), say("↑↓ scroll")
        if not self._job.items:
            waiting = Text(say("Reading the data and the tokenizer…"), "italic")
            return Text(printable(self._job.error), "bold red") if self._job.error else waiting
        sections = []
        for heading, lines in describe_check(self._job.items[0], say).items():
            texts = [Text(f"! {line.text}", "bold yellow") if line.is_warning else Text(line.text) for line in lines]
            for text in texts:
                text.highlight_regex(r"(?s)⟦.*?⟧", "green")
            sections.append(Text("\n").join([Text(heading, "bold underline"), *texts]))
        return Text("\n\n").join(sections)


def _report(settings: Settings, control: Control) -> Iterator[Metrics]:
    given = json.dumps(with_bundled_paths(settings).to_document())
    report, _ = last_json_of("engine.checking.report", [], control, given)
    if "error" in report:
        raise InputError(report["error"])
    yield report
