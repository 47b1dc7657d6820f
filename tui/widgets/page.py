"""The bases of the screens that open over the workbench, and the list that they choose from."""

from typing import Any

from rich.console import RenderableType
from textual.app import ComposeResult
from textual.await_complete import AwaitComplete
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import OptionList, Static

from tui.widgets.jobs import SECONDS_BETWEEN_LOOKS, Job
from tui.widgets.language import KeyHints, language
from tui.widgets.pacing import repeat

# In cells across: a dialog's border, padding and scroll bar.
FRAME = 5


class Modal[Result](ModalScreen[Result]):
    # Whether a sweep waits for it to close before going on to its next run.
    is_about_the_run = False
    frame: Widget

    def compose(self) -> ComposeResult:
        yield self.frame
        yield KeyHints()

    def dismiss(self, result: Result | None = None) -> AwaitComplete:
        """Keys typed quickly may ask twice, or under another screen, and Textual would then close the wrong one."""
        return super().dismiss(result) if self.is_active and self is self.app.screen else AwaitComplete()

    def change_language(self) -> None:
        """Redraw whatever is in words, and keep what was typed."""


class Page[Result](Modal[Result]):
    """It is drawn again when its `job` has come further, or its `index`, `problem` or `situation` has changed."""

    BINDINGS = [Binding("escape", "dismiss", "close")]
    is_about_the_run = True

    def __init__(self) -> None:
        super().__init__()
        self.text, self._drawn = Static(), object()
        self.frame = VerticalScroll(self.text, classes="dialog")
        self.job: Job[Any] | None = None
        self.index, self.problem = 0, ""

    def on_mount(self) -> None:
        repeat(self, SECONDS_BETWEEN_LOOKS, self.catch_up)
        self.catch_up()

    def action_move(self, change: int) -> None:
        self.index += change
        self.catch_up()

    def catch_up(self) -> None:
        situation, job = self.situation(), self.job
        state = situation, job, job and (job.count, job.is_done), self.index, self.problem, language(), self.app.size
        if state != self._drawn:
            self._drawn = state
            self.text.update(self.draw())

    def situation(self) -> object:
        return None

    def draw(self) -> RenderableType:
        raise NotImplementedError


def arrows(keys: str, description: str, action: str = "move") -> list[Binding]:
    """`keys` is ↑↓ or ←→. The action is given -1 or 1."""
    back, on = ("up", "down") if keys == "↑↓" else ("left", "right")
    return [
        Binding(on, f"{action}(1)", description, key_display=keys, priority=True),
        Binding(back, f"{action}(-1)", show=False, priority=True),
    ]


class Options(OptionList):
    @property
    def chosen(self) -> str:
        """The id of the highlighted option, or nothing."""
        option = self.highlighted_option
        return (option and option.id) or ""

    def move(self, change: int) -> None:
        (self.action_cursor_down if change > 0 else self.action_cursor_up)()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """With no room for a line, Textual lays none out, and fails if it is asked to page through them."""
        return action not in ("page_up", "page_down") or bool(self.scrollable_content_region.area)
