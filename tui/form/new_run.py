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
        Binding("ctrl+l", "keep", "for later", priority=True),
    ]

    def __init__(
        self,
        name: str,
        draft: Draft,
        start: Callable[[Settings], None],
        keep: Callable[[Settings], None] | None = None,
        checks_first: bool = False,
    ) -> None:
        """`keep` makes the run without starting it."""
        super().__init__(name, draft, "method.name")
        self._start, self._keep, self._checks_first = start, keep, checks_first

    def on_mount(self) -> None:
        if self._checks_first:
            self.call_after_refresh(self.action_check)

    def heading(self) -> str:
        return say("New run · {name}", name=self.subject)

    def action_apply(self) -> None:
        if self is self.app.screen and self.is_ready():
            self.dismiss()
            self._start(self.draft.settings())

    def action_keep(self) -> None:
        if self._keep and self is self.app.screen and self.is_ready():
            self.dismiss()
            self._keep(self.draft.settings())

    def action_check(self) -> None:
        if self.is_ready():
            self.app.push_screen(CheckPage(self.draft.settings()), lambda start: self.action_apply() if start else None)

    def leave(self) -> None:
        """The app keeps the draft, so nothing is lost."""
        self.typed_edit()
        self.dismiss()
