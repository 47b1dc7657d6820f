"""The editor of reward code and weights, and of an environment's code."""

import keyword
import os
import re
import shlex
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.text import Text
from textual.app import ComposeResult, SuspendNotSupported
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalGroup, VerticalScroll
from textual.widgets import Input, Label, TextArea

from engine.core.errors import InputError
from engine.settings import RewardSettings
from engine.settings.keys import Changes, parse_value
from engine.settings.loading import anchor_changes, changed
from engine.settings.rewards import BUILT_IN_OPTIONS, EDITABLE_FILES, READY_MADE
from sessions.editing.outside_edits import changed_originals, changed_working_copy
from sessions.formatting.wording import one_line
from sessions.store.revisions import WORKING_COPY, Edit, stored_files
from sessions.store.reward_code import as_folder, read_folder
from tui.editors.dialog import REMOVE, Dialog
from tui.editors.preview import EditPreview, Verdict
from tui.followed_run import FollowedRun
from tui.widgets.language import KeyHints, say

# A judge has too many for one line. Its rubric comes before these.
_JUDGE_LINES = (("model", "show_answer"), ("url", "api_key_env"))
_FIRST_FILE = "rewards.py"
_NEW_FUNCTION = '''def {name}(response: str, ground_truth: str) -> float | None:
    """Higher is better. None means that it does not apply."""
    return None
'''
_NEW_SHAPING = '''def {name}(observation: list[float], action: int, reward: float) -> float:
    """The agent is trained on the sum of these, in place of the environment's reward."""
    return reward
'''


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
    """One reward's place in the editor: its weight, and a built-in's options."""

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
        return added | anchor_changes(typed, Path.cwd())


class RewardEditor(Dialog):
    BINDINGS = [
        Binding("ctrl+g", "preview", "preview", priority=True),
        Binding("ctrl+o", "external", "$EDITOR", priority=True),
        Binding("ctrl+n", "next_file", "next file", priority=True),
        Binding("ctrl+r", "decline", "keep old code", priority=True),
    ]

    def __init__(
        self,
        run: FollowedRun,
        begun: Edit | None = None,
        keep: Callable[[Edit], None] | None = None,
        fork: Callable[[Edit], None] | None = None,
    ) -> None:
        """It starts from `begun`. With `keep`, the edit goes there and not to the run."""
        super().__init__()
        self._run = run
        self._begun, self._keep, self._fork = begun or Edit(), keep, fork or keep
        outside = changed_working_copy(run.session), changed_originals(run.session)
        self._outside = outside[0].edit | outside[1].edit
        self._changed_paths = [path for each in outside for path in each.paths]
        self._stored = run.session.reward_code()
        self._code = self._stored | self._outside.code | self._begun.code
        environment = run.settings.environment
        self._environment_file = environment.file.removeprefix(WORKING_COPY) if environment else ""
        self._reward_files = list(stored_files(run.settings)) or [_FIRST_FILE]
        modified = [name for name in self._code if self._code[name] != self._stored.get(name)]
        blamed = [name for name in self._reward_files if name in run.status.reason]
        self._file = (modified or blamed or self._reward_files)[0]
        self._area = TextArea.code_editor(language="python", theme="css", soft_wrap=True)
        self._loaded = ""

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            with VerticalScroll(id="reward-rows", can_focus=False):
                with Horizontal(classes="field"):
                    yield Label(classes="label note", id="add-label")
                    yield Input(compact=True, id="add")
                yield from map(RewardRow, changed(self._run.settings, self._begun.changes).rewards)
            yield self._area
            yield self.verdict
        yield KeyHints()

    def on_mount(self) -> None:
        self._open(self._file)
        (self._area if self._code else next(iter(self.query(SettingInput)), self.query_one("#add"))).focus()
        if rubrics := self.query(".rubric"):
            self.query_one("#reward-rows").add_class("with-judge")
            (self._area if self._code else rubrics.first()).focus()
        self.change_language()

    def change_language(self) -> None:
        title = say("Environment and rewards" if self._environment_file else "Rewards")
        self.query_one(".dialog").border_title = f"{title} · v{self._run.revision.reward_version}"
        self.query_one("#add-label", Label).update(say("add a reward"))
        self.query_one("#add", Input).placeholder = say("name a built-in or a new function, then enter")
        for row in self.query(RewardRow):
            row.change_language()
        if self._changed_paths:
            paths = ", ".join(map(str, self._changed_paths))
            self.tell(say("This is the new content of {paths}. Ctrl+s applies it.", paths=paths), "bold yellow")
        else:
            self.tell(say("Shift+tab goes to the weights. A weight of '{word}' drops that reward.", word=REMOVE))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return {"next_file": len(self._code) > 1, "decline": bool(self._changed_paths)}.get(action, True)

    def typed_edit(self) -> Edit:
        self._keep_typing()
        changes = {key: value for row in self.query(RewardRow) for key, value in row.changes().items()}
        code = {name: text for name, text in self._code.items() if text != self._stored.get(name)}
        return Edit(self._begun.changes | changes, code, self._outside.taken)

    def action_apply(self) -> None:
        self._keep_typing()
        if self._code and not self._environment_file and not any(row.reward.file for row in self.query(RewardRow)):
            self.tell(say("No reward calls this code. Give its function's name under 'add a reward'."), "bold red")
        elif self._keep:
            self._hand_over(self._keep)
        else:
            self.submit(self._run)

    def action_preview(self) -> None:
        def decide(verdict: Verdict | None) -> None:
            if verdict == "apply":
                self.action_apply()
            elif verdict and self._fork:
                self._hand_over(self._fork)

        self.app.push_screen(EditPreview(self._run.session, self.typed_edit()), decide)

    def _hand_over(self, take: Callable[[Edit], None]) -> None:
        edit = self.typed_edit()
        try:
            changed(self._run.settings, edit.changes)
        except InputError as error:
            self.tell(str(error), "bold red")
        else:
            self.dismiss()
            take(edit)

    def action_decline(self) -> None:
        self._code = dict(self._stored)
        self._open(self._reward_files[0])
        self.tell(say("This is the run's own code again. Ctrl+s keeps it."))

    def action_next_file(self) -> None:
        self._keep_typing()
        names = sorted(self._code)
        self._open(names[(names.index(self._file) + 1) % len(names)])

    def action_external(self) -> None:
        self._keep_typing()
        before = after = self._code.get(self._file, "")
        try:
            with self.app.suspend():
                try:
                    after = _edit_externally(self._file, before)
                except InputError as error:  # Raised through `suspend`, it would leave the screen off.
                    self.tell(str(error), "bold red")
        except SuspendNotSupported:
            self.tell("This terminal cannot be handed to another program.", "bold red")
        if after != before:
            self._code[self._file] = after
            self._open(self._file)
            self.action_apply()

    async def on_input_submitted(self, event: Input.Submitted) -> None:
        if event.input.id != "add":
            self.action_apply()
            return
        name = event.value.strip()
        if not name.isidentifier() or keyword.iskeyword(name):
            self.tell(f"Give a function's name, or one of {', '.join(READY_MADE)}.", "bold red")
        elif any(row.reward.name == name for row in self.query(RewardRow)):
            self.tell(f"There is already a reward named {name}.", "bold red")
        else:
            event.input.clear()
            await self._add(name)

    async def _add(self, name: str) -> None:
        self._keep_typing()
        file = self._file if self._file in self._reward_files else self._reward_files[0]
        text = self._code.get(file, "")
        is_defined = re.search(rf"^(async )?def {name}\(", text, re.MULTILINE)
        is_built_in = name in BUILT_IN_OPTIONS and not is_defined
        if not is_built_in and not is_defined:
            ready = EDITABLE_FILES.get(name)
            blank = _NEW_SHAPING if self._run.settings.method.reward_input == "transitions" else _NEW_FUNCTION
            function = ready.read_text(encoding="utf-8") if ready else blank.format(name=name)
            self._code[file] = f"{text.rstrip()}\n\n\n{function}".lstrip()
            self._open(file)
        # Unchecked until it is applied, since a built-in's options are yet to be typed.
        reward = RewardSettings.model_construct(name=name, file=None if is_built_in else WORKING_COPY + file)
        row = RewardRow(reward, is_new=True)
        rows = self.query_one("#reward-rows")
        await rows.set_class(reward.is_judge or rows.has_class("with-judge"), "with-judge").mount(row)
        self._area.move_cursor(self._area.document.end)
        (row.query(SettingInput).first() if is_built_in else self._area).focus()
        self.tell(say("{name} will be added when you apply.", name=name))

    def _open(self, name: str) -> None:
        self._file = name
        self._area.load_text(self._code.get(name, "").encode("utf-8", "replace").decode())
        self._loaded = self._area.text
        self._area.border_title = Text(one_line(name))

    def _keep_typing(self) -> None:
        # The text area evens out line ends, which must not pass for an edit.
        if self._area.text != self._loaded:
            self._code[self._file] = self._loaded = self._area.text


def _edit_externally(name: str, text: str) -> str:
    """The text as it was saved. The caller must have given up the terminal."""
    editor, name = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi", Path(name).name
    with as_folder({name: text}) as folder:
        try:
            subprocess.run([*shlex.split(editor), folder / name], check=True)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            raise InputError(f"The editor '{editor}' failed, so nothing changed. Check $EDITOR.") from error
        return read_folder(folder).get(name, text)
