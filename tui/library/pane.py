"""Home: the user's runs, the presets, and a preview of whichever is highlighted."""

from dataclasses import dataclass
from itertools import groupby

from rich.cells import cell_len
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container, Vertical
from textual.message import Message
from textual.widgets import OptionList
from textual.widgets.option_list import Option

from presets import Preset, all_presets, by_purpose
from sessions.formatting.wording import one_line
from sessions.store.home import family_of
from sessions.store.session import Session
from sessions.store.sweep import Sweep, sessions_of
from tui.library.preview import STARTS, Preview, Start
from tui.library.runs import HomeList, RunsPane
from tui.widgets.language import language, say
from tui.widgets.text import fitted

_LONGEST_NAME = 24
Entry = Preset | Start | Session | Sweep


class PresetList(HomeList):
    """By purpose, each with what it shows and what it downloads."""

    def __init__(self) -> None:
        super().__init__(classes="pane")
        self._presets: dict[str, Preset] = {}
        self._drawn: object = None

    @property
    def preset(self) -> Preset | Start | None:
        return next((each for each in STARTS if each.action == self.chosen), self._presets.get(self.chosen))

    def reload(self) -> None:
        self._presets = {str(preset.path): preset for preset in by_purpose(all_presets())}
        self._draw()

    def on_resize(self) -> None:
        self._draw()

    def _draw(self) -> None:
        presets, width = list(self._presets.values()), (self.size.width or self.app.size.width - 2) - 1
        if not presets or self._drawn == (drawn := (presets, width, language())):
            return
        self._drawn, self.border_title = drawn, say("Presets")
        names = min(_LONGEST_NAME, max(cell_len(preset.name) for preset in presets)) + 1
        sizes = max(map(cell_len, [say("download"), *(say(preset.download) for preset in presets)]))

        def line(preset: Preset) -> Text:
            name, size = Text(f" {one_line(preset.name)}", "cyan"), Text(one_line(say(preset.download)), "dim")
            summary = fitted(say(preset.summary), width - names - sizes - 2)
            return Text(" ").join([fitted(name, names), summary, fitted(size, sizes)])

        options = [
            Option(Text.assemble((f"+ {say(each.title)}", "bold cyan"), (f"  {each.key}", "dim")), id=each.action)
            for each in STARTS
        ]
        for purpose, alike in groupby(presets, lambda preset: preset.purpose):
            heading = fitted(Text(one_line(say(purpose)), "bold"), width - sizes) + Text(say("download"), "dim")
            options.append(Option(heading, disabled=True))
            options += [Option(line(each), id=str(each.path)) for each in alike]
        chosen = self.chosen
        self.set_options(options)
        if chosen not in (*(each.action for each in STARTS), *self._presets):
            chosen = str(presets[0].path)
        self.highlighted = self.get_option_index(chosen)


class LibraryPane(Vertical):
    BINDINGS = [Binding("right,left", "other_list", show=False)]

    @dataclass
    class Chosen(Message):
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
