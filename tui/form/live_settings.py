"""The form of a run's settings. Those that can change while it goes on are edited here."""

from engine.core.declaration import Change
from engine.settings.keys import change_needed
from sessions.store.home import command_on
from sessions.store.session import Session
from tui.followed_run import FollowedRun
from tui.form.draft import Draft
from tui.form.screen import Form
from tui.widgets.language import say


class SettingsEditor(Form):
    def __init__(self, run: FollowedRun) -> None:
        super().__init__(run.session.name, Draft(run.settings), "train.learning_rate")
        self.followed = run

    @property
    def session(self) -> Session:
        return self.followed.session

    def heading(self) -> str:
        return say("Live settings · {name}", name=self.subject)

    def locked_because(self) -> str:
        if change_needed(self.key) is Change.NEW_RUN:
            return super().locked_because()
        return say(
            "To change it, leave this and press f, or: {command}",
            command=command_on(self.session, "fork", "--set", f"{self.key}=") + "…",
        )

    def action_apply(self) -> None:
        if self.is_ready():
            self.submit(self.followed)
