"""The main screen: home, or the panes of one run, and which of them have room."""

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.screen import Screen

from engine.core.records import Group
from tui.buckets.pane import BucketsPane
from tui.control.pane import ActionsPane
from tui.curves.pane import CurvesPane
from tui.followed_run import FollowedRun
from tui.library.pane import LibraryPane
from tui.rollouts.overview import StepPane
from tui.rollouts.pane import RolloutsPane
from tui.status_lines import MessageLine, StatusLine
from tui.widgets.language import KeyHints
from tui.widgets.pacing import repeat

_SECONDS_BETWEEN_LISTINGS = 3.0
# The curves' least height, and their least share of a tall screen.
_FIGURES, _FIGURES_BESIDE_IMAGES = (8, 0.45), (6, 0.3)
_LEAST_HEIGHT, _AROUND_THE_LIST = 4, 3


class Workbench(Screen[None]):
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (110, "wide")]
    VERTICAL_BREAKPOINTS = [(0, "short"), (34, "tall")]
    AUTO_FOCUS = ""
    ALLOW_IN_MAXIMIZED_VIEW = "Footer, StatusLine, #bottom"

    def __init__(self) -> None:
        super().__init__()
        self.status_line, self.message_line, self.library = StatusLine(), MessageLine(), LibraryPane()
        self.preview, self.step, self.actions = self.library.preview, StepPane(), ActionsPane()
        self.rollouts, self.buckets = RolloutsPane(), BucketsPane()
        self.curves = CurvesPane(self.rollouts.go_to)
        self._panes, self._groups = Vertical(id="run"), Horizontal(self.step, self.rollouts)

    def compose(self) -> ComposeResult:
        yield self.status_line
        yield self.library
        with self._panes:
            yield self._groups
            yield Horizontal(self.buckets, self.actions, self.curves, id="figures")
        with Vertical(id="bottom"):
            yield self.message_line
            yield KeyHints()

    def on_mount(self) -> None:
        repeat(self, _SECONDS_BETWEEN_LISTINGS, self.relist)

    def on_screen_resume(self) -> None:
        self.relist()

    @property
    def is_home(self) -> bool:
        return self.has_class("browsing")

    def relist(self) -> None:
        if self.is_home:
            self.library.reload()

    def show(self, run: FollowedRun | None, hidden: FollowedRun | None) -> None:
        """`hidden` is the run that trains in this process while another is looked at."""
        self.status_line.show(run, hidden)
        self.message_line.show(run, has_runs=bool(self.library.runs.count))
        self.rollouts.has_strip = not self.step.display or self.maximized is self.rollouts
        self.rollouts.show(run)
        if self.is_home:
            return
        cursor, held_step = self.rollouts.cursor, self.rollouts.held_step
        self.step.show(cursor if self.has_class("wide") and self.rollouts.has_groups else None)
        self.buckets.show(run, held_step)
        self.actions.show(run, held_step)
        self.curves.show(run, held_step)
        if error := self.curves.redraw_error:
            self.message_line.announce(error)
            self.curves.toggle_redrawn()
        self._share_height(cursor.groups if cursor else [])

    def _share_height(self, groups: list[Group]) -> None:
        """The groups take what they need, and the curves all the rest, which is never less than their share."""
        if self.maximized or not (room := self._panes.size.height):
            return
        least, share = _FIGURES_BESIDE_IMAGES if any(group.images for group in groups) else _FIGURES
        most = max(_LEAST_HEIGHT, room - (least if self.has_class("short") else max(least, int(share * room))))
        if most != self.rollouts.most_height:
            self.rollouts.most_height = most
            self.rollouts.refresh()
        listed = min(most, len(groups) + _AROUND_THE_LIST) if self.step.display else 0
        self._groups.styles.height = max(self.rollouts.wanted_height(), listed)

    def browse(self, browsing: bool) -> None:
        self.minimize()
        self.set_class(browsing, "browsing")
        if browsing:
            self.library.reload()
            self.library.enter()
        else:
            self.set_focus(self.rollouts)

    def action_zoom(self) -> None:
        if self.maximized:
            self.minimize()
        elif self.focused and not self.is_home:
            self.maximize(self.focused, container=False)

    def action_look(self) -> None:
        if self.library.entry:
            self.post_message(LibraryPane.Chosen(self.library.entry, train=False))

    def on_step_pane_clicked(self, clicked: StepPane.Clicked) -> None:
        if self.rollouts.cursor:
            self.rollouts.cursor.hold(clicked.index)

    def on_key(self) -> None:
        if self.preview.holds_error:
            self.preview.holds_error = False
            self.library.show_preview()
