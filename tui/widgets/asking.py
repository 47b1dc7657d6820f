"""Small dialogs: one that asks for a line of text, and one that asks before something is done."""

from collections.abc import Callable

from rich.text import Text
from textual import events
from textual.binding import Binding
from textual.containers import Vertical
from textual.widgets import Input, Static

from engine.core.errors import InputError
from sessions.formatting.wording import one_line, printable
from tui.widgets.language import say
from tui.widgets.page import Modal
from tui.widgets.text import error_text


class AskForText(Modal[None]):
    """It stays open, with the reason, for as long as `take` refuses the text."""

    DEFAULT_CLASSES = "small"
    BINDINGS = [Binding("enter", "take", "save", priority=True), Binding("escape", "dismiss", "cancel")]

    def __init__(self, title: str, text: str, take: Callable[[str], object]) -> None:
        super().__init__()
        self._take = take
        self._entry, self._advice = Input(one_line(text), compact=True), Static()
        self.frame = Vertical(self._entry, self._advice, classes="dialog")
        self.frame.border_title = Text(one_line(title))

    def action_take(self) -> None:
        if self is not self.app.screen:
            return
        try:
            self._take(self._entry.value.strip())
        except (InputError, OSError) as error:
            self._advice.update(error_text(say(str(error))))
        else:
            self.dismiss()


class Confirm(Modal[str]):
    """It ends with the key that was pressed, if that is one of `answers`. Each has its meaning, already translated."""

    DEFAULT_CLASSES = "small"
    BINDINGS = [Binding("escape,n", "dismiss", "cancel")]

    def __init__(self, question: str, answers: dict[str, str]) -> None:
        super().__init__()
        self._answers = answers
        keys = (Text.assemble((key, "bold cyan"), f"  {meaning}") for key, meaning in answers.items())
        self.frame = Vertical(Static(Text("\n").join([Text(printable(question), "bold"), *keys])), classes="dialog")

    def on_key(self, event: events.Key) -> None:
        if answer := next((keys for keys in self._answers if event.key in keys.split(" / ")), None):
            event.stop()
            self.dismiss(answer.split(" / ")[0])
