"""Opens the repair screens on the followed run, and carries what comes of one to the next."""

from collections.abc import Callable
from functools import partial

from textual.app import App

from sessions.analysis.search import Hit
from sessions.link.messages import Pause
from sessions.store.revisions import Edit
from sessions.store.session import Session
from tui.editors.preview import EditPreview, Verdict
from tui.editors.rewards import RewardEditor
from tui.followed_run import FollowedRun
from tui.repair.browser import Browser
from tui.repair.diagnoses import DiagnosesPage
from tui.repair.forking import ForkPage
from tui.repair.trying import TryPage
from tui.repair.versions import VersionsPage
from tui.shell.workbench import Workbench


class Tools:
    def __init__(
        self, app: App[None], workbench: Workbench, run: FollowedRun, train: Callable[[Session], None]
    ) -> None:
        """`train` leaves the run for another."""
        self._app, self._workbench, self.run, self._train = app, workbench, run, train
        self._query = ""

    def offers(self, name: str) -> bool:
        run = self.run
        is_ours = run.has_runner or not run.is_training
        needs = {"versions": run.has_rewards and is_ours, "try_model": run.writes and is_ours}
        return needs.get(name, True)

    def search(self) -> None:
        self._app.push_screen(Browser(self.run.session, self._query), self._go_to)

    def follow_prompt(self) -> None:
        cursor = self._workbench.rollouts.cursor
        if cursor and cursor.group and cursor.group.step <= self.run.steps_done:
            self._query = f"same:{cursor.group.step}-{cursor.group.group} "
            self.search()

    def diagnose(self) -> None:
        self._app.push_screen(DiagnosesPage(self.run))

    def try_model(self) -> None:
        self._pause()
        self._app.push_screen(TryPage(self.run))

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

    def _pause(self) -> None:
        if self.run.is_training and self.run.has_runner:
            self.run.send(Pause())

    def _go_to(self, result: tuple[str, Hit | None] | None) -> None:
        self._query, hit = result or (self._query, None)
        if hit:
            self._workbench.browse(False)
            self._workbench.rollouts.go_to(hit.group.step, hit.group.group, hit.index)
