"""New run from my data: a file, then a method that fits it, a model and rewards. The form and its check follow."""

import contextlib
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from rich.text import Text
from textual.binding import Binding
from textual.containers import Vertical
from textual.widgets import Input
from textual.widgets.option_list import Option

from engine.core.errors import InputError
from engine.data.formats.text_formats import DATA_SUFFIXES, suffix_of
from engine.data.survey import Fit, Survey, survey
from engine.methods.catalogue import METHODS
from engine.settings import RewardSettings, Settings
from engine.settings.keys import Changes, with_changes
from engine.settings.loading import anchor_changes, validate
from engine.settings.rewards import READY_MADE
from sessions.formatting.wording import one_line, question
from tui.form.models import is_text_only, suggested_models
from tui.widgets.jobs import Job
from tui.widgets.language import language, say
from tui.widgets.page import FRAME, Options, Page, arrows
from tui.widgets.text import error_text, fitted

# Each step's title, and what may be typed in it.
STEPS = {
    "source": ("Which data?", "a file, a folder, or a hub data set"),
    "method": ("Which method?", "type to narrow the list"),
    "model": ("Which model?", "type to narrow the list, or give a hub id or a folder"),
    "teacher": ("Which teacher?", "type to narrow the list, or give a hub id or a folder"),
    "rewards": ("Which rewards?", "or your own, as file.py:function"),
}
_DONE = "\0done"
METHOD_SUMMARIES = {
    "grpo": "Samples several answers, and learns from their rewards.",
    "gspo": "As grpo, with one ratio for a whole answer.",
    "dapo": "As grpo, with a wider upper clip and no KL.",
    "dr_grpo": "As grpo, without its bias toward long answers.",
    "cispo": "As grpo, with clipped weights in place of clipped updates.",
    "sft": "Imitates the responses.",
    "dpo": "Prefers the chosen response of each pair.",
    "cpo": "As dpo, with no reference model.",
    "simpo": "As dpo, by mean log-probability and with no reference.",
    "orpo": "Imitates the chosen response, and avoids the rejected.",
    "kto": "Learns from responses labelled true or false.",
    "gkd": "Learns from a larger model, token by token.",
    "ppo": "Learns from rewards, with a critic.",
    "reward": "Trains a reward model on the pairs.",
}
REWARD_SUMMARIES = {
    "final_number": "1 if it ends on the answer's number.",
    "exact_match": "1 if it equals the answer.",
    "math_verify": "1 if it is mathematically equal to the answer.",
    "cer": "The share of the answer's characters that it gets right.",
    "ocr_combined": "Mostly cer, with a bonus for an exact match.",
    "latex": "As cer, for formulas.",
    "length": "1 for up to 100 characters, and less beyond.",
}
_DATA_SUFFIXES = (*DATA_SUFFIXES, ".zip")
_MOST_LISTED = 500


class FromData(Page[tuple[Path, Settings]]):
    BINDINGS = [
        Binding("enter", "choose", "choose", priority=True),
        *arrows("↑↓", "move"),
        Binding("tab", "complete", show=False, priority=True),
        Binding("escape", "back", "back"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._answers, self._trail = Answers(), ["source"]
        self._entry, self._list = Input(compact=True), Options(compact=True)
        self._list.can_focus, self._listed = False, object()
        self.frame = Vertical(self.text, self._entry, self._list, classes="dialog")

    def on_option_list_option_selected(self) -> None:
        self.action_choose()

    def action_move(self, change: int) -> None:
        self.catch_up()
        (self._list.action_cursor_down if change > 0 else self._list.action_cursor_up)()

    def action_complete(self) -> None:
        self.catch_up()
        if self._step == "source" and self._list.chosen:
            self._type(self._list.chosen)

    def action_back(self) -> None:
        if len(self._trail) == 1:
            self.dismiss()
            return
        self._trail.pop()
        self.problem = ""
        self._type(self._answers.source if self._step == "source" else "")

    def action_choose(self) -> None:
        self.catch_up()
        answers, chosen, step, self.problem = self._answers, self._list.chosen, self._step, ""
        if not chosen:
            return
        if step == "source" and chosen.endswith("/") and chosen != self._entry.value:
            self._type(chosen)
        elif step == "source":
            source = answers.source = anchor_changes({"data.source": chosen}, Path.cwd())["data.source"]
            self.job = Job(self, lambda control: [survey(source, control)])
            self._go_on()
        elif step == "rewards" and chosen != _DONE:
            (answers.rewards.remove if chosen in answers.rewards else answers.rewards.append)(chosen)
            self._type("")
        else:
            if step == "method":
                answers.teacher, answers.rewards = "", []
            if step != "rewards":
                setattr(answers, step, chosen)
            self._go_on()

    def situation(self) -> object:
        listed = self._step, self._entry.value, list(self._answers.rewards), self.job and self.job.is_done
        if (listed, language()) != self._listed:
            self._listed = listed, language()
            self._list.set_options(self._options())
            enabled = [index for index, option in enumerate(self._list.options) if not option.disabled]
            self._list.highlighted = enabled[0] if enabled else None
        return listed, self._list.chosen

    def draw(self) -> Text:
        title, hint = STEPS[self._step]
        self.frame.border_title = f"{say('New run from my data')} · {say(title)}"
        self._entry.placeholder, job, found = say(hint), self.job, self._survey
        if self._step == "source" or job is None:
            return Text(say("JSON, JSONL, CSV, Parquet, or a folder of images. Tab completes a path."), "dim")
        if found is None:
            return error_text(job.error) if job.error else Text(say("Reading the data…"), "italic")
        width, fit = self.app.size.width - FRAME, self._fit
        name, columns = one_line(Path(self._answers.source).name), one_line(", ".join(found.columns))
        about = say("{name}: {rows} rows, with the columns {columns}", name=name, rows=found.rows, columns=columns)
        lines = [
            Text(about, "bold"),
            Text(one_line("   ".join(f"{say(role)} ← {column}" for role, column in fit.roles.items())), "cyan"),
            fitted(Text(f"{say('first row')}: {one_line(question(fit.prompt)[:width])}"), width),
            *(fitted(Text(f"  → {one_line(target[:width])}", "dim"), width) for target in fit.targets),
            Text(one_line(" · ".join(getattr(self._answers, step) for step in self._trail[1:-1])), "bold"),
            error_text(self.problem),
        ]
        return Text("\n").join(filter(None, lines))

    @property
    def _step(self) -> str:
        return self._trail[-1]

    @property
    def _survey(self) -> Survey | None:
        return self.job.result if self.job else None

    @property
    def _fit(self) -> Fit:
        assert self._survey
        method = self._list.chosen if self._step == "method" else self._answers.method
        return self._survey.fits.get(method) or next(iter(self._survey.fits.values()))

    def _type(self, text: str) -> None:
        self._entry.value = text
        self._entry.action_end()

    def _go_on(self) -> None:
        method = METHODS.get(self._answers.method)
        skipped = {
            "teacher": method and "teacher_model" not in method.model_fields,
            "rewards": method and not method.needs.rewards,
        }
        later = [step for step in list(STEPS)[list(STEPS).index(self._step) + 1 :] if not skipped.get(step)]
        if later:
            self._trail.append(later[0])
            self._type("")
            return
        try:
            self.dismiss((Path(self._answers.source), self._answers.settings(self._fit)))
        except InputError as error:
            self.problem = str(error)

    def _options(self) -> list[Option]:
        typed, found = self._entry.value.strip(), self._survey
        if self._step == "source":
            return _or_typed(_paths_like(typed), typed)
        if found is None:
            return []
        if self._step == "method":
            return _methods(found, typed)
        if self._step == "rewards":
            return _rewards(self._fit, self._answers.rewards, typed)
        models = sorted(suggested_models(), key=lambda name: is_text_only(name) == self._fit.has_images)
        return _or_typed([name for name in models if typed.lower() in name.lower()], typed)


def _option(value: str, remark: str = "", label: str = "", is_disabled: bool = False) -> Option:
    line = Text.assemble((one_line(label or value).ljust(16), "cyan"), (f" {one_line(remark)}", "dim"))
    return Option(line, value, is_disabled)


def _or_typed(names: list[str], typed: str) -> list[Option]:
    own = [_option(typed, say("use this"))] if typed and typed not in names else []
    return [*map(_option, names), *own]


def _methods(found: Survey, typed: str) -> list[Option]:
    options = [_option(name, say(METHOD_SUMMARIES.get(name, ""))) for name in found.fits if typed in name]
    for name, why in found.misfits.items():
        needs = METHODS[name].needs
        what = say(needs.rows) if needs.images or "images" not in why else say("rows without images")
        options.append(_option(name, say("needs {what}", what=what), is_disabled=True))
    return options


def _rewards(fit: Fit, chosen: list[str], typed: str) -> list[Option]:
    """Without answers, only those that compare with none."""
    ready = [RewardSettings(name=name) for name in REWARD_SUMMARIES if name in READY_MADE]
    fitting = [each.name for each in ready if fit.has_answers or not (each.needs_answer or each.file)]
    options = [_option(_DONE, label=say("Go on to the check"))] if chosen and not typed else []
    for name in dict.fromkeys([*fitting, *chosen, *([typed] if ":" in typed else [])]):
        if typed in name:
            mark = "✓" if name in chosen else " "
            options.append(_option(name, say(REWARD_SUMMARIES.get(name, "")), f"{mark} {name}"))
    return options


@dataclass
class Answers:
    source: str = ""
    method: str = ""
    model: str = ""
    teacher: str = ""
    rewards: list[str] = field(default_factory=list)

    def settings(self, fit: Fit) -> Settings:
        changes: Changes = {"model.name": self.model, "data.source": self.source, "method.name": self.method}
        if self.teacher:
            changes |= {"method.teacher_model": self.teacher} | ({} if fit.has_responses else {"method.lmbda": 1.0})
        for reward in self.rewards:
            file, _, name = reward.rpartition(":")
            changes |= {f"rewards.{name}.file": file} if file else {f"rewards.{name}.function": name}
        return validate(with_changes({}, anchor_changes(changes, Path.cwd())))


def _paths_like(typed: str) -> list[str]:
    """The data files and folders whose path begins so. A folder's ends in `/`."""
    folder, slash, start = typed.rpartition("/")

    def is_wanted(path: Path) -> bool:
        if not path.name.lower().startswith(start.lower()) or (path.name.startswith(".") and not start):
            return False
        return suffix_of(path) in _DATA_SUFFIXES or path.is_dir()

    with contextlib.suppress(OSError, ValueError, RuntimeError):
        paths = (each for each in Path(folder + slash).expanduser().iterdir() if is_wanted(each))
        names = [folder + slash + each.name + ("/" if each.is_dir() else "") for each in islice(paths, _MOST_LISTED)]
        return sorted(names, key=lambda name: (name.endswith("/"), name))
    return []
