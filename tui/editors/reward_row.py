"""One reward's place in the editor: its weight, and a built-in's options."""

from typing import Any

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalGroup
from textual.widgets import Input, Label, TextArea

from engine.settings import RewardSettings
from engine.settings.keys import Changes, parse_value
from engine.settings.rewards import BUILT_IN_OPTIONS
from sessions.formatting.wording import one_line
from sessions.store.revisions import WORKING_COPY
from tui.widgets.language import say

REMOVE = "remove"
# A judge has too many for one line. Its rubric comes before these.
_JUDGE_LINES = (("model", "show_answer"), ("url", "api_key_env"))


class SettingInput(Input):
    """One setting, typed as it would be after `--set KEY=`."""

    def __init__(self, key: str, value: Any) -> None:
        self.key = key
        self._original = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
        super().__init__(self._original, placeholder=say("unset"), compact=True)

    @property
    def is_changed(self) -> bool:
        return self.value != self._original


class RewardRow(VerticalGroup):
    def __init__(self, reward: RewardSettings, is_new: bool = False) -> None:
        super().__init__()
        self.reward, self._is_new = reward, is_new
        self._key = f"rewards.{reward.name}"
        self._weight = SettingInput(f"{self._key}.weight", f"{reward.weight:g}").add_class("weight")
        self._weight_label, self._source = Label(classes="note"), Label(classes="note")
        self._rubric = TextArea(reward.rubric or "", compact=True, highlight_cursor_line=False, classes="rubric")
        self._loaded_rubric = self._rubric.text

    def on_mount(self) -> None:
        self.change_language()

    def change_language(self) -> None:
        file = (self.reward.file or "").removeprefix(WORKING_COPY)
        source = say("{name}() in {file}", name=self.reward.callee, file=file) if file else say("built in")
        self._rubric.placeholder = say("a question to which yes is the good answer")
        self._weight_label.update(say("weight"))
        self._source.update(Text(one_line(source)))

    def compose(self) -> ComposeResult:
        reward = self.reward
        with Horizontal(classes="field"):
            yield Label(reward.name, classes="label")
            yield self._weight_label
            yield self._weight
            yield self._source
            yield from self._options(() if reward.file or reward.is_judge else BUILT_IN_OPTIONS[reward.callee])
        if reward.is_judge:
            with Horizontal(classes="field judge tall"):
                yield Label("rubric", classes="note")
                yield self._rubric
            for options in _JUDGE_LINES:
                yield Horizontal(*self._options(options), classes="field judge")

    def _options(self, options: tuple[str, ...]) -> ComposeResult:
        for option in options:
            yield Label(option, classes="note")
            field = SettingInput(f"{self._key}.{option}", getattr(self.reward, option))
            yield field.add_class("option", option)

    def changes(self) -> Changes:
        if self._weight.value.strip() == REMOVE:
            return {} if self._is_new else {self._key: None}
        source = {"file": self.reward.file} if self.reward.file else {"function": self.reward.name}
        added = {f"{self._key}.{key}": value for key, value in source.items()} if self._is_new else {}
        edited = [field for field in self.query(SettingInput) if field.is_changed]
        typed = {field.key: parse_value(field.key, field.value) for field in edited}
        if self._rubric.text != self._loaded_rubric:
            typed[f"{self._key}.rubric"] = self._rubric.text.strip() or None
        return added | typed
