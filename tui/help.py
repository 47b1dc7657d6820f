"""What `?` shows."""

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Footer, Static

_SECTIONS = {
    "The run": {
        "space": "Pause, between tokens, or carry on.",
        ".": "Train one step, then pause.",
        "e": "Edit reward code and weights. An edit is tried before it applies.",
        "s": "Edit the learning rate, temperature and other live settings.",
        "q": "Save and quit. `tiller resume` carries on from the same step.",
    },
    "Rollouts": {
        "← →  enter": "Select a completion; open its group in full.",
        "↑ ↓  [ ]": "Previous and next group; previous and next step.",
        "g  l": "Go to the first step; follow the newest again.",
        "d": "Edits against the answer: in colour, with marks, or off.",
    },
    "The screen": {
        "p": "Presets and sessions. Enter starts or resumes one; o only looks.",
        "c": "The next curves. A vertical line marks an edit.",
        "tab  z": "Move to the next pane; let it fill the screen, or put it back.",
        "ctrl+p": "The command palette.",
    },
    "Reading it": {
        "adv": "How far above its group a completion scored. Training moves toward positive ones.",
        "tied": "Every completion in the group scored the same, so it teaches nothing.",
        "[cut]": "The completion reached method.max_completion_length.",
        "loss": "With one update a step it reads about 0 by construction. Watch the reward and gradient norm.",
        "buckets": "used: share of groups so far. score: how learnable it has lately been. "
        "prob: chance of the next draw. succ: recent success rate. pass@1: on held-out rows.",
    },
}


class HelpScreen(ModalScreen[None]):
    BINDINGS = [Binding("escape,question_mark,q", "dismiss", "close")]

    def compose(self) -> ComposeResult:
        table = Table.grid(padding=(0, 1))
        table.add_column(no_wrap=True)
        for heading, entries in _SECTIONS.items():
            table.add_row(Text(heading, "bold underline"), "")
            for keys, meaning in entries.items():
                table.add_row(Text(keys, "cyan"), Text(meaning))
        with VerticalScroll(classes="dialog") as page:
            page.border_title, page.border_subtitle = "Help", "↑↓ scroll"
            yield Static(table)
        yield Footer(show_command_palette=False, compact=True)
