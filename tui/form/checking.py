"""The report of `tiller check`, before a start. It is made in another process, which keeps MLX out of the screen's."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from rich.text import Text
from textual.binding import Binding

from engine.core.control import Control
from engine.core.errors import InputError, TillerError
from engine.core.records import Metrics
from engine.settings import Settings
from presets import with_bundled_paths
from sessions.analysis.check_wording import describe_check
from sessions.analysis.wording import printable
from tui.widgets.jobs import SECONDS_BETWEEN_LOOKS, Job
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
    command = [sys.executable, "-P", "-m", "engine.checking.report"]
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as printed:
        given.write(json.dumps(with_bundled_paths(settings).to_document()).encode())
        given.seek(0)
        with subprocess.Popen(command, stdin=given, stdout=printed, stderr=subprocess.DEVNULL) as child:
            try:
                while child.poll() is None:
                    control.poll()
                    time.sleep(SECONDS_BETWEEN_LOOKS)
            finally:
                child.kill()
        if child.returncode:
            raise TillerError(f"The check ended with status {child.returncode}. `tiller check` may say why.")
        printed.seek(0)
        report = json.loads(printed.read().splitlines()[-1])
    if "error" in report:
        raise InputError(report["error"])
    yield report
