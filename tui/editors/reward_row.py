"""One reward's line in the editor: its weight, and a built-in's options."""

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.widgets import Label

from engine.settings import RewardSettings
from engine.settings.keys import Changes
from engine.settings.rewards import BUILT_IN_OPTIONS
from sessions.revisions import WORKING_COPY
from sessions.wording import one_line
from tui.editors.dialog import SettingInput

REMOVE = "remove"


class RewardRow(Horizontal):
    def __init__(self, reward: RewardSettings, is_new: bool = False) -> None:
        super().__init__(classes="field")
        self.reward, self._is_new = reward, is_new
        self._key = f"rewards.{reward.name}"
        self._weight = SettingInput(f"{self._key}.weight", f"{reward.weight:g}").add_class("weight")

    def compose(self) -> ComposeResult:
        reward = self.reward
        yield Label(reward.name, classes="label")
        yield Label("weight", classes="note")
        yield self._weight
        source = f"{reward.callee}() in {reward.file.removeprefix(WORKING_COPY)}" if reward.file else "built in"
        yield Label(Text(one_line(source)), classes="note")
        for option in () if reward.file else BUILT_IN_OPTIONS[reward.callee]:
            yield Label(option, classes="note")
            field = SettingInput(f"{self._key}.{option}", getattr(reward, option))
            yield field.add_class("option")

    def changes(self) -> Changes:
        if self._weight.value.strip() == REMOVE:
            return {} if self._is_new else {self._key: None}
        source = (
            {f"{self._key}.file": self.reward.file} if self.reward.file else {f"{self._key}.function": self.reward.name}
        )
        typed = {field.key: field.setting for field in self.query(SettingInput) if field.is_changed}
        return (source if self._is_new else {}) | typed
