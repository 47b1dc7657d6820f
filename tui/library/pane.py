"""The list of presets and saved sessions."""

from dataclasses import dataclass

from rich.text import Text
from textual.binding import Binding
from textual.message import Message
from textual.widgets import OptionList
from textual.widgets.option_list import Option

from engine.errors import InputError
from presets import Preset, all_presets
from sessions.home import all_sessions
from sessions.session import RunState, Session
from sessions.wording import one_line
from tui.language import language, say
from tui.status_lines import STATE_MARKS

Entry = Preset | Session


class LibraryPane(OptionList):
    BINDINGS = [
        Binding("enter", "select", "choose"),
        Binding("o", "open", "open"),
        Binding("j", "cursor_down", show=False),
        Binding("k", "cursor_up", show=False),
    ]

    @dataclass
    class Chosen(Message):
        entry: Entry
        train: bool

    def __init__(self) -> None:
        super().__init__(classes="pane")
        self._entries: dict[str, Entry] = {}
        self._labels: dict[str, Text] = {}
        self._language = ""

    @property
    def entry(self) -> Entry | None:
        option = self.highlighted_option
        return self._entries.get(option.id or "") if option else None

    def reload(self) -> None:
        presets, sessions = all_presets(), all_sessions()
        labels = {str(preset.path): Text(one_line(preset.name)) for preset in presets}
        labels |= {str(session.folder): _label(session) for session in sessions}
        if list(labels.items()) == list(self._labels.items()) and language() == self._language:
            return
        self._language, self.border_title = language(), say("Presets")
        highlighted = self.highlighted_option.id if self.highlighted_option else None
        self._labels, self._entries = labels, dict(zip(labels, [*presets, *sessions], strict=True))
        options = [Option(label, id=key) for key, label in labels.items()]
        heading = Text("\n" + (say("Sessions") if sessions else say("No sessions yet")), "bold")
        options.insert(len(presets), Option(heading, disabled=True))
        self.set_options(options)
        self.highlighted = self.get_option_index(highlighted) if highlighted in labels else 0

    def highlight(self, session: Session) -> None:
        if str(session.folder) in self._entries:
            self.highlighted = self.get_option_index(str(session.folder))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "open" or isinstance(self.entry, Session)

    def on_option_list_option_selected(self) -> None:
        if self.entry:
            self.post_message(self.Chosen(self.entry, train=True))

    def action_open(self) -> None:
        if self.entry:
            self.post_message(self.Chosen(self.entry, train=False))


def _label(session: Session) -> Text:
    try:
        state = session.status().state
    except (InputError, OSError):
        state = RunState.FAILED
    return Text.assemble(STATE_MARKS[state], " ", one_line(session.name))
