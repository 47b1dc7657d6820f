"""The main screen: where the panes go, and which of them have room."""

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.screen import Screen

from tui.buckets.pane import BucketsPane
from tui.curves.pane import CurvesPane
from tui.episodes.pane import ActionsPane
from tui.followed_run import FollowedRun
from tui.library.pane import LibraryPane
from tui.library.preview import Preview
from tui.rollouts.pane import RolloutsPane
from tui.status_lines import MessageLine, StatusLine
from tui.widgets.language import KeyHints
from tui.widgets.pacing import repeat

_SECONDS_BETWEEN_LISTINGS = 3.0


class Workbench(Screen[None]):
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (110, "wide")]
    VERTICAL_BREAKPOINTS = [(0, "short"), (34, "tall")]
    AUTO_FOCUS = ""
    ALLOW_IN_MAXIMIZED_VIEW = "Footer, StatusLine, #bottom"

    def __init__(self) -> None:
        super().__init__()
        self.status_line, self.message_line = StatusLine(), MessageLine()
        self.library, self.preview = LibraryPane(), Preview(classes="pane")
        self.rollouts, self.buckets, self.curves = RolloutsPane(), BucketsPane(), CurvesPane()
        self.actions = ActionsPane()

    def compose(self) -> ComposeResult:
        yield self.status_line
        with Horizontal():
            yield self.library
            with Vertical():
                yield self.preview
                yield self.rollouts
                with Horizontal(id="figures"):
                    yield self.buckets
                    yield self.actions
                    yield self.curves
        with Vertical(id="bottom"):
            yield self.message_line
            yield KeyHints()

    def on_mount(self) -> None:
        self.library.reload()
        repeat(self, _SECONDS_BETWEEN_LISTINGS, self.relist)

    def relist(self) -> None:
        if self.library.display:
            self.library.reload()

    def show(self, run: FollowedRun | None) -> None:
        for part in (self.status_line, self.message_line, self.rollouts, self.buckets, self.actions):
            part.show(run)
        self.curves.show(run, self.rollouts.held_step)
        if error := self.curves.redraw_error:
            self.message_line.announce(error)
            self.curves.toggle_redrawn()
        cursor = self.rollouts.cursor
        self.set_class(bool(cursor and any(group.images for group in cursor.groups)), "pictured")
        # With no run, the preview has the rollouts' place whatever is in focus.
        self.set_class(run is None, "empty")

    def browse(self, browsing: bool) -> None:
        """The list shows its preview in the rollouts' place. On a narrow screen it shows only then."""
        self.minimize()
        self.set_class(browsing, "browsing")
        self.library.reload()
        self.preview.show(self.library.entry)
        self.set_focus(self.library if browsing else self.rollouts)

    def change_language(self) -> None:
        """The other panes are redrawn with each frame."""
        self.library.reload()
        self.preview.show(self.library.entry)

    def toggle_zoom(self) -> None:
        if self.maximized:
            self.minimize()
        elif self.focused:
            self.maximize(self.focused, container=False)

    def on_curves_pane_cursor_moved(self, moved: CurvesPane.CursorMoved) -> None:
        self.rollouts.go_to(moved.step)

    def on_key(self) -> None:
        if self.preview.holds_error:
            self.preview.holds_error = False
            self.preview.show(self.library.entry)

    def on_descendant_focus(self) -> None:
        self.set_class(self.focused is self.library, "browsing")

    def on_option_list_option_highlighted(self) -> None:
        self.preview.show(self.library.entry)
        self.refresh_bindings()
