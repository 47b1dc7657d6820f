"""The list of presets and saved sessions."""

from dataclasses import dataclass

from rich.text import Text
from textual.binding import Binding
from textual.message import Message
from textual.widgets.option_list import Option

from presets import Preset, all_presets
from sessions.analysis.wording import one_line
from sessions.store.home import all_sessions, family_of
from sessions.store.session import Session
from sessions.store.sweep import Sweep, sessions_of
from tui.library.lineage import in_lineage
from tui.widgets.language import language, say
from tui.widgets.options import Options

Entry = Preset | Session | Sweep


class LibraryPane(Options):
    BINDINGS = [
        Binding("enter", "select", "choose"),
        Binding("o", "open", "open"),
        Binding("m", "mark", "mark"),
        Binding("right,left", "other_part", show=False),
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
        self._marked: set[str] = set()

    @property
    def entry(self) -> Entry | None:
        option = self.highlighted_option
        return self._entries.get(option.id or "") if option else None

    def reload(self) -> None:
        presets, sessions = all_presets(), all_sessions()
        runs = {str(run.folder): (run, label) for run, label in in_lineage(sessions)}
        labels = {str(preset.path): Text(one_line(preset.name)) for preset in presets}
        labels |= {key: Text("*" * (key in self._marked), "bold") + label for key, (_, label) in runs.items()}
        if list(labels.items()) == list(self._labels.items()) and language() == self._language:
            return
        self._language, self.border_title = language(), say("Presets")
        self.border_subtitle = say("→ sessions: {count}", count=len(sessions)) if sessions else say("no sessions")
        highlighted = self.highlighted_option.id if self.highlighted_option else None
        self._labels, self._entries = (
            labels,
            dict(zip(labels, [*presets, *(run for run, _ in runs.values())], strict=True)),
        )
        options = [Option(label, id=key) for key, label in labels.items()]
        if sessions:
            options.insert(len(presets), Option(Text(f"\n{say('Sessions')}", "bold"), disabled=True))
        self.set_options(options)
        self.highlighted = self.get_option_index(highlighted) if highlighted in labels else 0

    def highlight(self, session: Session) -> None:
        if str(session.folder) in self._entries:
            self.highlighted = self.get_option_index(str(session.folder))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return super().check_action(action, parameters) and (
            action not in ("open", "mark") or isinstance(self.entry, Session | Sweep)
        )

    def to_compare(self) -> list[Session]:
        """Those that are marked, and the highlighted one. With none marked, its family."""
        if isinstance(self.entry, Session) and not self._marked:
            return family_of(self.entry)
        entries = [*(entry for key, entry in self._entries.items() if key in self._marked), self.entry]
        return [session for entry in entries if isinstance(entry, Session | Sweep) for session in sessions_of(entry)]

    def action_other_part(self) -> None:
        """On a short screen the presets alone fill the list."""
        is_preset = isinstance(self.entry, Preset)
        first = next((key for key, entry in self._entries.items() if isinstance(entry, Preset) != is_preset), None)
        if first:
            self.highlighted = self.get_option_index(first)
            self.scroll_to_highlight(top=True)

    def action_mark(self) -> None:
        if isinstance(self.entry, Session | Sweep):
            self._marked ^= {str(self.entry.folder)}
            self.reload()

    def on_option_list_option_selected(self) -> None:
        if self.entry:
            self.post_message(self.Chosen(self.entry, train=True))

    def action_open(self) -> None:
        if self.entry:
            self.post_message(self.Chosen(self.entry, train=False))
