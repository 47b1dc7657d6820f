"""Opens the repair screens on the followed run, and carries what comes of one to the next."""

from collections.abc import Callable
from functools import partial

from textual.app import App

from engine.core.errors import InputError
from sessions.link.messages import Checkpoint, Pause
from sessions.results.conversation import Conversation
from sessions.rollouts.query_words import parse_query
from sessions.rollouts.search import Hit
from sessions.store.pins import Pin, Pinned, add_pin
from sessions.store.revisions import Edit
from sessions.store.session import Session
from tui.editors.preview import EditPreview, Verdict
from tui.editors.rewards import RewardEditor
from tui.followed_run import FollowedRun
from tui.repair.browser import Browser
from tui.repair.chat import ChatPage
from tui.repair.diagnoses import DiagnosesPage, ExplainPage
from tui.repair.exporting import ExportPage
from tui.repair.forking import ForkPage
from tui.repair.held_out import HeldOutPage
from tui.repair.pins import PinsPage
from tui.repair.report import ReportPage
from tui.repair.versions import VersionsPage
from tui.rollouts.cards import View
from tui.rollouts.inspector import Inspector
from tui.shell.workbench import Workbench
from tui.widgets.language import say


class Tools:
    def __init__(
        self, app: App[None], workbench: Workbench, run: FollowedRun, train: Callable[[Session], None]
    ) -> None:
        """`train` leaves the run for another."""
        self._app, self._workbench, self.run, self._train = app, workbench, run, train
        self._query, self._conversation = "", Conversation()
        # The better completion of a pin that is being made, and the worse.
        self._half_pinned: list[Pinned | None] = [None, None]

    def applies(self, name: str) -> bool:
        run = self.run
        is_ours = run.has_runner or not run.is_training
        method, needs = run.settings.method, {"chat": run.writes and is_ours}
        needs |= dict.fromkeys(("edit_rewards", "versions"), run.has_rewards and is_ours)
        needs |= dict.fromkeys(("explain", "pins", "pin"), method.scores_samples)
        return (needs | dict.fromkeys(("held_out", "report"), method.needs.model)).get(name, True)

    def search(self) -> None:
        self._app.push_screen(Browser(self.run.session, self._query), self._go_to)

    def follow_prompt(self) -> None:
        cursor = self._workbench.rollouts.cursor
        if cursor and cursor.group and cursor.group.step <= self.run.steps_done and not cursor.is_held_out:
            self._query = f"same:{cursor.group.step}-{cursor.group.group} "
            self.search()

    def diagnose(self) -> None:
        self._app.push_screen(DiagnosesPage(self.run))

    def chat(self) -> None:
        self._pause()
        self._app.push_screen(ChatPage(self.run, self._conversation))

    def explain(self) -> None:
        def search(query: str | None) -> None:
            if query:
                self._query = query
                self.search()

        self._app.push_screen(ExplainPage(self.run.session), search)

    def held_out(self) -> None:
        self._app.push_screen(HeldOutPage(self.run.session))

    def pins(self) -> None:
        self._app.push_screen(PinsPage(self.run.session))

    def report(self) -> None:
        if self.run.has_runner:
            self.run.send(Checkpoint())
        self._app.push_screen(ReportPage(self.run.session))

    def export(self) -> None:
        if self.run.has_runner:
            self.run.send(Checkpoint())
        self._app.push_screen(ExportPage(self.run.session))

    def edit_rewards(self) -> None:
        self._app.push_screen(RewardEditor(self.run, fork=self.fork))

    def versions(self) -> None:
        def preview(edit: Edit | None) -> None:
            if edit:
                self._app.push_screen(EditPreview(self.run.session, edit), partial(decide, edit))

        def decide(edit: Edit, verdict: Verdict | None) -> None:
            if verdict:
                (self.run.send if verdict == "apply" else self.fork)(edit)

        self._app.push_screen(VersionsPage(self.run.session), preview)

    def fork(self, edit: Edit | None = None) -> None:
        """The run is paused, which saves its latest step and keeps its checkpoints from being pruned meanwhile."""
        self._pause()
        page = ForkPage(self.run, edit or Edit(), self._workbench.rollouts.held_step)
        self._app.push_screen(page, lambda child: self._train(child) if child else None)

    def pin(self, side: int) -> None:
        """`side` is 0 for the better completion, and 1 for the worse."""
        announce, pane = self._workbench.message_line.announce, self._workbench.rollouts
        if self._workbench.is_home or not (pane.cursor and (group := pane.cursor.group)):
            return
        if group.rollouts[pane.selected].reward is None:
            raise InputError(say("A completion can be pinned once it is scored."))
        self._half_pinned[side] = Pinned.of(group, pane.selected, pane.cursor.is_held_out)
        pane.cursor.hold(pane.cursor.index)
        better, worse = self._half_pinned
        if better and worse:
            self._half_pinned, number = [None, None], add_pin(self.run.session, Pin(better, worse))
            announce(say("That is pin {number}. Every preview checks it, and * lists them.", number=number))
        elif better:
            announce(say("Now press - on one that it should beat."))
        else:
            announce(say("Now press + on one that should beat it."))

    def _pause(self) -> None:
        if self.run.is_training and self.run.has_runner:
            self.run.send(Pause())

    def _go_to(self, result: tuple[str, Hit | None] | None) -> None:
        self._query, hit = result or (self._query, None)
        if hit and parse_query(self._query).held_out:
            self._app.push_screen(Inspector(hit.group, hit.index, View(self.run.session.image_paths(hit.group))))
        elif hit:
            self._workbench.browse(False)
            self._workbench.rollouts.go_to(hit.group.step, hit.group.group, hit.index)
