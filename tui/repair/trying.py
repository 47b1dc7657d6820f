"""A prompt of the user's own, answered by the policy as it is and as it began."""

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.widgets import Input

from engine.core.records import Question
from sessions.analysis.wording import printable
from tui.followed_run import FollowedRun
from tui.widgets.language import retell, say
from tui.widgets.page import Page


class TryPage(Page[None]):
    BINDINGS = [Binding("enter", "ask", "ask (again)", priority=True), Binding("tab", "app.focus_next", "image")]
    AUTO_FOCUS = "Input"

    def __init__(self, run: FollowedRun) -> None:
        super().__init__()
        self._run, self._asked = run, Question("", "", -1)
        self._prompt, self._image = Input(compact=True), Input(compact=True)
        self.frame = VerticalScroll(
            self._prompt, self._image, self.text.add_class("answers"), classes="dialog", can_focus=False
        )

    def action_ask(self) -> None:
        typed = self._prompt.value, self._image.value.strip()
        self._asked = Question(*typed, self._asked.attempt + 1 if typed == (self._asked.text, self._asked.image) else 0)
        self._run.send(self._asked)

    def situation(self) -> object:
        run = self._run
        return self._asked, run.answered, run.progress, run.has_runner

    def draw(self) -> RenderableType:
        run, answered = self._run, self._run.answered
        self.frame.border_title = say("Try the model")
        self._prompt.placeholder, self._image.placeholder = say("a prompt"), say("an image's path, for a vision model")
        if self._asked.attempt < 0:
            return Text(say("Nothing here changes the run, or what it will sample."), "dim")
        if answered is None or answered.question != self._asked:
            if not run.has_runner:
                return Text(printable(run.load_error or run.status.reason), "bold red")
            return Text(
                f"{printable(retell(run.progress.activity)) if run.progress.is_loading else say('writing')}…", "italic"
            )
        if answered.error:
            return Text(printable(answered.error), "bold red")
        table = Table(box=None, expand=True, padding=(0, 2, 0, 0))
        for name in (say("now, at step {step}", step=run.steps_done), say("at the start")):
            table.add_column(name, ratio=1, overflow="fold")
        table.add_row(
            *(
                Text.assemble(printable(each.completion), (f" {say('[cut]')}" * (each.finish == "length"), "yellow"))
                for each in answered.rollouts
            )
        )
        return table
