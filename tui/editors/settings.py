"""The form of the settings that can change while a run goes on."""

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.events import DescendantFocus
from textual.widgets import Footer, Label

from engine.errors import InputError
from engine.settings.declaration import Change
from engine.settings.keys import FIELDS, change_needed, flatten
from engine.settings.loading import changed
from sessions.revisions import Edit
from tui.editors.dialog import EditDialog, SettingInput

_MOST_WANTED = ["train.learning_rate", "method.temperature", "train.steps", "method.beta"]


class _Form(VerticalScroll, can_focus=False, inherit_bindings=False):
    """The arrows move between fields, and the form scrolls to follow."""


class SettingsEditor(EditDialog):
    BINDINGS = [
        Binding("up", "app.focus_previous", show=False),
        Binding("down", "app.focus_next", "move", key_display="↑↓"),
    ]

    def compose(self) -> ComposeResult:
        settings = self.followed.session.settings
        values = flatten(settings.to_document())
        tables = ("train.", "method.", *(["curriculum."] if settings.curriculum else []))
        live = [key for key in FIELDS if key.startswith(tables) and change_needed(key) is Change.LIVE]
        with Vertical(classes="dialog") as dialog:
            dialog.border_title = "Live settings"
            dialog.border_subtitle = "data, method and seed change in a fork"
            with _Form():
                for key in dict.fromkeys(_MOST_WANTED + live):
                    with Horizontal(classes="field"):
                        yield Label(FIELDS[key].title or key, classes="label")
                        yield SettingInput(key, values.get(key))
                        yield Label(key, classes="note")
            yield self.verdict
        yield Footer(show_command_palette=False, compact=True)

    def typed_edit(self) -> Edit:
        return Edit({field.key: field.setting for field in self.query(SettingInput) if field.is_changed})

    def on_descendant_focus(self, _: DescendantFocus) -> None:
        self._advise()

    def on_input_changed(self) -> None:
        self._advise()

    def on_input_submitted(self) -> None:
        self.action_apply()

    def _advise(self) -> None:
        try:
            changed(self.followed.session.settings, self.typed_edit().changes)
        except InputError as error:
            self.tell(str(error), "bold red")
        else:
            if isinstance(self.focused, SettingInput):
                self.tell(FIELDS[self.focused.key].description or "")
