"""The table of the user's runs, which sorts and filters."""

from pathlib import Path

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.widgets import Input, Static
from textual.widgets.option_list import Option

from sessions.compare.summary import Summary, stamp_of, summarise
from sessions.store.home import all_sessions
from sessions.store.sweep import Run
from tui.library.table import ORDERS, Row, draw_table, rows_of
from tui.widgets.language import say
from tui.widgets.page import Options


class HomeList(Options):
    BINDINGS = [
        Binding("enter", "select", "choose"),
        Binding("j", "cursor_down", show=False),
        Binding("k", "cursor_up", show=False),
    ]


class RunsPane(Vertical):
    BINDINGS = [
        Binding("o", "screen.look", "open"),
        Binding("n", "app.from_data", "new"),
        Binding("slash", "filter", "filter"),
        Binding("S", "sort", "sort"),
        Binding("m", "mark", "mark"),
        Binding("R", "app.manage('rename')", "rename"),
        Binding("N", "app.manage('note')", "note"),
        Binding("D,delete", "app.manage('remove')", "remove", key_display="D"),
        Binding("P", "app.manage('pause')", show=False),
        Binding("X", "app.manage('stop')", show=False),
        Binding("Q", "app.manage('queue')", show=False),
    ]

    def __init__(self) -> None:
        super().__init__(classes="pane")
        self.list, self._heading, self._filter = HomeList(compact=True), Static(), Input(compact=True)
        self._filter.display = False
        self.marked: set[str] = set()
        self._order = next(iter(ORDERS))
        self._known: dict[Path, tuple[object, Summary]] = {}
        self._rows: dict[str, Row] = {}
        self._lines: list[Text] = []

    def compose(self) -> ComposeResult:
        yield from (self._filter, self._heading, self.list)

    @property
    def count(self) -> int:
        return len(self._known)

    @property
    def row(self) -> Row | None:
        return self._rows.get(self.list.chosen)

    @property
    def marked_runs(self) -> list[Run]:
        return [row.run for key, row in self._rows.items() if key in self.marked]

    def reload(self) -> None:
        """Only a session that has changed is read again."""
        known = {}
        for session in all_sessions():
            stamp, before = stamp_of(session), self._known.get(session.folder)
            known[session.folder] = before if before and before[0] == stamp else (stamp, summarise(session))
        self._known = known
        self._draw()

    def highlight(self, run: Run) -> None:
        if str(run.folder) in self._rows:
            self.list.highlighted = self.list.get_option_index(str(run.folder))

    def action_mark(self) -> None:
        if self.row:
            self.marked ^= {str(self.row.run.folder)}
            self._draw()

    def action_sort(self) -> None:
        orders = list(ORDERS)
        self._order = orders[(orders.index(self._order) + 1) % len(orders)]
        self._draw()
        self.list.highlighted = 0 if self._rows else None

    def action_filter(self) -> None:
        self._filter.display, self._filter.placeholder = True, say("a name, state, method, model or note")
        self.screen.set_focus(self._filter)

    def on_input_changed(self) -> None:
        self._draw()

    def on_key(self, event: events.Key) -> None:
        """Enter keeps the filter, and escape drops it."""
        is_kept = self._filter.has_focus and event.key in ("enter", "down")
        if self._filter.display and (is_kept or event.key == "escape"):
            event.stop().prevent_default()
            self._filter.value = self._filter.value if is_kept else ""
            self._filter.display = bool(self._filter.value)
            self.screen.set_focus(self.list)

    def on_resize(self) -> None:
        self._draw()

    def _draw(self) -> None:
        summaries = [summary for _, summary in self._known.values()]
        rows = {str(row.run.folder): row for row in rows_of(summaries, self._order, self._filter.value)}
        width = (self.size.width or self.app.size.width - 2) - 1
        lines = draw_table(list(rows.values()), width, self._order, self.marked)
        live = sum(summary.is_live for summary in summaries)
        self.border_title = f"{say('Runs')} · {self.count}" + (f" · {say('{count} live', count=live)}" if live else "")
        self.border_subtitle = say("→ presets · n new run from my data")
        is_same, self._rows = (lines, list(rows)) == (self._lines, list(self._rows)), rows
        if is_same:
            return
        self._lines, chosen = lines, self.list.chosen
        self._heading.update(lines[0] if rows else Text(say("No run matches."), "dim"))
        self.list.set_options(Option(line, id=key) for key, line in zip(rows, lines[1:], strict=True))
        self.list.highlighted = list(rows).index(chosen) if chosen in rows else 0 if rows else None
