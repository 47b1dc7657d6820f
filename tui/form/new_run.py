"""The form that a preset opens, to start a run from."""

from collections.abc import Callable

from textual.binding import Binding

from engine.settings import Settings
from tui.form.checking import CheckPage
from tui.form.draft import Draft
from tui.form.screen import Form
from tui.widgets.language import say


class NewRunForm(Form):
    BINDINGS = [
        Binding("ctrl+s", "apply", "start", key_display="⏎", priority=True),
        Binding("ctrl+g", "check", "check first", priority=True),
    ]

    def __init__(self, name: str, draft: Draft, start: Callable[[Settings], None]) -> None:
        super().__init__(name, draft, "method.name")
        self._start = start

    def heading(self) -> str:
        return say("New run · {name}", name=self.subject)

    def action_apply(self) -> None:
        if self is self.app.screen and self.is_ready():
            self.dismiss()
            self._start(self.draft.settings())

    def action_check(self) -> None:
        if self.is_ready():
            self.app.push_screen(CheckPage(self.draft.settings()), lambda start: self.action_apply() if start else None)

    def action_cancel(self) -> None:
        """The app keeps the draft, so nothing is lost."""
        self.typed_edit()
        self.dismiss()
