"""Asks for a name, and saves settings as the user's own preset."""

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.widgets import Input, Static

from engine.core.errors import InputError
from engine.settings import Settings
from sessions.editing.own_presets import own_preset_path, save_preset
from sessions.formatting.wording import printable
from sessions.store.session import Session
from tui.widgets.language import KeyHints, say
from tui.widgets.modal import Modal


class SavePreset(Modal[str]):
    """It ends with the name that was saved, or with nothing."""

    DEFAULT_CLASSES = "small"
    BINDINGS = [Binding("enter", "save", "save", priority=True), Binding("escape", "dismiss", "cancel")]

    def __init__(self, settings: Settings, name: str, session: Session | None) -> None:
        super().__init__()
        self._settings, self._session, self._may_replace = settings, session, ""
        self._entry, self._advice = Input(name, compact=True), Static()

    def compose(self) -> ComposeResult:
        with Vertical(self._entry, self._advice, classes="dialog") as dialog:
            dialog.border_title = say("Name of the preset")
        yield KeyHints()

    def action_save(self) -> None:
        name = self._entry.value.strip()
        try:
            if own_preset_path(name).exists() and name != self._may_replace:
                self._may_replace = name
                self._advice.update(Text(say("You have a preset of that name. Enter again replaces it."), "yellow"))
                return
            save_preset(name, self._settings, self._session)
        except (InputError, OSError) as error:
            self._advice.update(Text(printable(error), "bold red"))
        else:
            self.dismiss(name)
