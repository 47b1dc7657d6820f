"""Home: the user's runs, the presets, and a preview of whichever is highlighted."""

from dataclasses import dataclass

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container, Vertical
from textual.message import Message
from textual.widgets import OptionList

from presets import Preset
from sessions.store.home import family_of
from sessions.store.session import Session
from sessions.store.sweep import Sweep, sessions_of
from tui.library.presets import PresetList
from tui.library.preview import Preview
from tui.library.runs import RunsPane
from tui.widgets.language import say

Entry = Preset | Session | Sweep


class LibraryPane(Vertical):
    BINDINGS = [Binding("right,left", "other_list", show=False)]

    @dataclass
    class Chosen(Message):
        """With no entry, a run is to be made from the user's data."""

        entry: Entry | None
        train: bool

    def __init__(self) -> None:
        super().__init__()
        self.runs, self.presets, self.preview = RunsPane(), PresetList(), Preview()

    def compose(self) -> ComposeResult:
        yield self.runs
        yield Container(self.presets, self.preview, id="choices")

    @property
    def entry(self) -> Entry | None:
        if self.has_class("in-presets"):
            return self.presets.preset
        return self.runs.row.run if self.runs.row else None

    def reload(self) -> None:
        self.runs.reload()
        self.presets.reload()
        count = self.runs.count
        self.runs.display = bool(count)
        self.presets.border_subtitle = say("→ sessions: {count}", count=count) if count else say("no sessions")
        if not count and not self.has_class("in-presets"):
            self.enter(in_presets=True)
        self.show_preview()

    def enter(self, in_presets: bool = False) -> None:
        in_presets |= not self.runs.count
        self.set_class(in_presets, "in-presets")
        self.screen.set_focus(self.presets if in_presets else self.runs.list)
        self.show_preview()

    def show_preview(self) -> None:
        self.preview.show(self.presets.preset if self.has_class("in-presets") else self.runs.row)

    def action_other_list(self) -> None:
        self.enter(in_presets=not self.has_class("in-presets"))

    def to_compare(self) -> list[Session]:
        """Those that are marked, and the highlighted one. With none marked, its family."""
        if isinstance(self.entry, Session) and not self.runs.marked:
            return family_of(self.entry)
        entries = [*self.runs.marked_runs, self.entry]
        return [session for entry in entries if isinstance(entry, Session | Sweep) for session in sessions_of(entry)]

    def on_descendant_focus(self) -> None:
        self.set_class(self.screen.focused is self.presets, "in-presets")
        self.show_preview()

    def on_option_list_option_highlighted(self) -> None:
        self.show_preview()
        self.screen.refresh_bindings()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.set_class(event.option_list is self.presets, "in-presets")
        self.post_message(self.Chosen(self.entry, train=True))
