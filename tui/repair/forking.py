"""Chooses a checkpoint to go back to, and what to change from there on."""

from rich.text import Text
from textual.binding import Binding
from textual.containers import Vertical

from engine.core.declaration import Change
from engine.core.errors import InputError
from engine.settings.keys import Changes
from engine.settings.loading import changed
from sessions.editing.fork import fork_session, revision_for_fork
from sessions.formatting.wording import number, one_line, own_figures
from sessions.rollouts.reward_versions import versions_of
from sessions.store.home import unused_folder
from sessions.store.logs import Row
from sessions.store.revisions import Edit
from sessions.store.session import Session
from tui.editors.rewards import RewardEditor
from tui.followed_run import FollowedRun
from tui.form.draft import Draft
from tui.form.screen import Form
from tui.history import pass_at_1_of
from tui.widgets.jobs import Job
from tui.widgets.language import say
from tui.widgets.page import Options, Page
from tui.widgets.text import error_text


class ForkPage(Page[Session]):
    """It ends with the fork. `edit` is one of the latest rewards, and `before` the step that is on screen."""

    BINDINGS = [
        Binding("enter", "fork", "fork and train", priority=True),
        Binding("e", "rewards", "rewards"),
        Binding("r", "toggle_rewards", "old/new rewards"),
        Binding("s", "settings", "settings"),
    ]

    def __init__(self, run: FollowedRun, edit: Edit, before: int | None) -> None:
        super().__init__()
        self._run, self._session, self._edit, self._before = run, run.session, edit, before
        self._changes: Changes = {}
        self._takes_latest_rewards = run.has_rewards
        self._steps: list[int] = []
        self._was_warned = False
        self._list = Options(compact=True)
        self.frame = Vertical(self._list, self.text.add_class("verdict"), classes="dialog")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self._run.has_rewards or action not in ("rewards", "toggle_rewards")

    async def action_dismiss(self, result: Session | None = None) -> None:
        """An edit that was typed is not dropped at the first asking."""
        if (self._edit or self._changes) and not self._was_warned:
            self._was_warned, self.problem = True, say("Your changes are not applied. Escape again drops them.")
            return
        await super().action_dismiss(result)

    def action_toggle_rewards(self) -> None:
        self._takes_latest_rewards = not self._takes_latest_rewards

    def action_rewards(self) -> None:
        def keep(edit: Edit) -> None:
            self._edit, self._takes_latest_rewards = edit, True

        self.app.push_screen(RewardEditor(self._run, self._edit, keep))

    def action_settings(self) -> None:
        try:
            if self._step is not None:
                start = changed(revision_for_fork(self._session, self._step).settings, self._whole_edit.changes)
                self.app.push_screen(_ForkForm(self._session, Draft(start), self._changes))
        except InputError as error:
            self.problem = str(error)

    def action_fork(self) -> None:
        if self._step is not None and (self.job is None or self.job.is_done):
            given, edit = (self._session, self._step, unused_folder(f"{self._session.name}-fork")), self._whole_edit
            self.problem = ""
            self.job = Job(self, lambda control: [fork_session(*given, edit.changes, control, edit.code)])

    def catch_up(self) -> None:
        if self.job and self.job.result and self.is_current:
            self.dismiss(self.job.result)
        else:
            super().catch_up()

    def situation(self) -> object:
        if (steps := self._session.checkpoints.steps()[::-1]) != self._steps:
            self._list_checkpoints(steps)
        return self._step, self._edit, dict(self._changes), self._takes_latest_rewards

    def draw(self) -> Text:
        self.frame.border_title = Text(say("Fork {name} from", name=one_line(self._session.name)))
        if self._step is None:
            return Text(say("There is no checkpoint yet."))
        latest = self._session.revision
        revision = latest if self._takes_latest_rewards else revision_for_fork(self._session, self._step)
        lines = [Text(say("The original stays as it is. The fork takes the settings of that step."))]
        if self._edit and self._takes_latest_rewards:
            rewards = say("It trains with rewards v{version} and your edit.", version=revision.reward_version)
            lines.append(Text(rewards, "bold"))
        elif self._run.has_rewards:
            lines.append(Text(say("It trains with rewards v{version}.", version=revision.reward_version), "bold"))
        lines.append(Text(one_line(", ".join(f"{key} = {value}" for key, value in self._changes.items())), "bold"))
        if problem := self.problem or (self.job and self.job.error):
            lines.append(error_text(problem))
        elif self.job:
            lines.append(Text(say("Forking…")))
        return Text("\n").join(filter(None, lines))

    @property
    def _step(self) -> int | None:
        return None if self._list.highlighted is None else self._steps[self._list.highlighted]

    @property
    def _whole_edit(self) -> Edit:
        rewards = versions_of(self._session)[-1].restoring() | self._edit if self._takes_latest_rewards else Edit()
        return rewards | Edit(self._changes)

    def _list_checkpoints(self, steps: list[int]) -> None:
        """It starts at the last one before the step on screen, and else follows the newest until one is chosen."""
        chosen = self._step if self._list.highlighted else None
        if not self._steps and self._before is not None:
            chosen = self._before - 1
        evaluations = {row["step"]: row for row in self._session.evaluation_rows()}
        self._steps = steps
        self._list.set_options(_line(step, evaluations.get(step)) for step in steps)
        earlier = (index for index, step in enumerate(steps) if chosen is None or step <= chosen)
        self._list.highlighted = next(earlier, None)


class _ForkForm(Form):
    allowed, heading = Change.FORK, "Settings of the fork · {name}"

    def __init__(self, session: Session, draft: Draft, changes: Changes) -> None:
        super().__init__(session.name, draft, session)
        self._changes = changes

    def action_apply(self) -> None:
        if self.is_ready():
            self._changes |= self.draft.changes()
            self.dismiss()


def _line(step: int, figures: Row | None) -> Text:
    line = Text.assemble((say("step {step}", step=f"{step:<5}"), "bold"))
    if figures:
        known = [f"{say(name)} {number(figures[name])}" for name in ("reward", "loss") if figures.get(name) is not None]
        line.append("  ".join(["", say("held-out"), *known, pass_at_1_of(figures)]).rstrip())
        line.append(own_figures(figures, say))
    return line
