"""What both editors do alike: send an edit, wait for the verdict, and never drop typing unasked."""

from rich.text import Text
from textual.binding import Binding
from textual.widgets import Static

from sessions.formatting.wording import printable
from sessions.link.messages import EditAnswered
from sessions.store.revisions import Edit
from tui.followed_run import FollowedRun
from tui.widgets.language import say
from tui.widgets.page import Modal

# Typed as a reward's weight, it drops that reward.
REMOVE = "remove"


class Dialog(Modal[None]):
    BINDINGS = [
        Binding("ctrl+s", "apply", "apply", priority=True),
        Binding("escape", "cancel", "cancel", priority=True),
    ]
    is_about_the_run = True

    def __init__(self) -> None:
        super().__init__()
        self.verdict = Static(classes="verdict")
        self._is_waiting = False
        self._warned_of: Edit | None = None

    def typed_edit(self) -> Edit:
        raise NotImplementedError

    def tell(self, text: str, style: str = "") -> None:
        self.verdict.update(Text(printable(text), style))

    def action_apply(self) -> None:
        raise NotImplementedError

    def submit(self, run: FollowedRun) -> None:
        if self._is_waiting:
            return
        edit = self.typed_edit()
        if not edit:
            self.dismiss()
            return
        self._is_waiting = True
        self.tell(say("Trying it…"))
        run.send(edit)

    def action_cancel(self) -> None:
        edit = self.typed_edit()
        if edit and edit != self._warned_of and not self._is_waiting:
            self._warned_of = edit
            warning = say("These changes are not applied. Ctrl+s applies them; escape again drops them.")
            self.tell(warning, "bold yellow")
        else:
            self.dismiss()

    def take_answer(self, answer: EditAnswered) -> None:
        if not self._is_waiting:
            return
        self._is_waiting = False
        if answer.accepted:
            self.dismiss()
        else:
            self.tell(answer.text, "bold red")
