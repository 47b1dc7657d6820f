"""Each version of the rewards, against the one in force."""

from rich.text import Text
from textual.binding import Binding

from sessions.formatting.wording import one_line, printable
from sessions.rollouts.reward_versions import difference, versions_of
from sessions.store.revisions import Edit
from sessions.store.session import Session
from tui.widgets.language import say
from tui.widgets.page import Page, arrows

_STYLES = {"+": "green", "-": "red", "@": "dim"}


class VersionsPage(Page[Edit]):
    """It ends with the edit that would bring the chosen one back."""

    BINDINGS = [
        Binding("enter", "choose", "preview and restore", priority=True),
        *arrows("←→", "version"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._versions = versions_of(session)
        self.index = max(0, len(self._versions) - 2)

    def action_choose(self) -> None:
        self.dismiss(self._versions[self.index % len(self._versions)].restoring())

    def draw(self) -> Text:
        chosen, latest = self._versions[self.index % len(self._versions)], self._versions[-1]
        self.frame.border_title, self.frame.border_subtitle = say("Reward versions"), say("↑↓ scroll")
        listed = []
        for each in self._versions:
            about = f"v{each.number}  {say('from step {step}', step=each.first_step)}  {one_line(each.weights)}"
            listed.append(Text(f"› {about}", "bold") if each is chosen else Text(f"  {about}"))
        changed = [Text(printable(line), _STYLES.get(line[:1], "")) for line in difference(chosen, latest)]
        return Text("\n").join([*listed, Text(), *(changed or [Text(say("It is the same as the one in force."))])])
