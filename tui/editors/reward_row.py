"""One reward's line in the editor: its weight, and a built-in's options."""

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.widgets import Label

from engine.settings import RewardSettings
from engine.settings.keys import Changes
from engine.settings.rewards import BUILT_IN_OPTIONS
from sessions.analysis.wording import one_line
from sessions.store.revisions import WORKING_COPY
from tui.editors.dialog import SettingInput
from tui.widgets.language import say

REMOVE = "remove"


class RewardRow(Horizontal):
    def __init__(self, reward: RewardSettings, is_new: bool = False) -> None:
        super().__init__(classes="field")
        self.reward, self._is_new = reward, is_new
        self._key = f"rewards.{reward.name}"
        self._weight = SettingInput(f"{self._key}.weight", f"{reward.weight:g}").add_class("weight")
        self._weight_label, self._source = Label(classes="note"), Label(classes="note")

    def on_mount(self) -> None:
        self.change_language()

    def change_language(self) -> None:
        file = (self.reward.file or "").removeprefix(WORKING_COPY)
        source = say("{name}() in {file}", name=self.reward.callee, file=file) if file else say("built in")
        self._weight_label.update(say("weight"))
        self._source.update(Text(one_line(source)))

    def compose(self) -> ComposeResult:
        reward = self.reward
        yield Label(reward.name, classes="label")
        yield self._weight_label
        yield self._weight
        yield self._source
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
