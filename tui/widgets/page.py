"""A screen over the workbench, which follows something that changes."""

from typing import TypeVar

from rich.console import RenderableType
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.widget import Widget
from textual.widgets import Static

from tui.widgets.jobs import SECONDS_BETWEEN_LOOKS
from tui.widgets.language import KeyHints, language
from tui.widgets.modal import Modal
from tui.widgets.pacing import repeat

Result = TypeVar("Result")


class Page(Modal[Result]):
    """It is drawn again whenever what `situation` gives has changed, and only then."""

    BINDINGS = [Binding("escape", "dismiss", "close")]

    def __init__(self) -> None:
        super().__init__()
        self.text, self._drawn = Static(), object()
        self.frame: Widget = VerticalScroll(self.text, classes="dialog")

    def compose(self) -> ComposeResult:
        yield self.frame
        yield KeyHints()

    def on_mount(self) -> None:
        repeat(self, SECONDS_BETWEEN_LOOKS, self.catch_up)
        self.catch_up()

    def catch_up(self) -> None:
        if (situation := (self.situation(), language(), self.app.size)) != self._drawn:
            self._drawn = situation
            self.text.update(self.draw())

    def situation(self) -> object:
        return None

    def draw(self) -> RenderableType:
        raise NotImplementedError
