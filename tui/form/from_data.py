"""New run from my data: a file, then a method that fits it, a model and rewards. The form and its check follow."""

from pathlib import Path

from rich.text import Text
from textual.binding import Binding
from textual.containers import Vertical
from textual.widgets import Input
from textual.widgets.option_list import Option

from engine.core.errors import InputError
from engine.data.survey import Fit, Survey, survey
from engine.methods.catalogue import METHODS
from engine.settings import Settings
from engine.settings.loading import anchor_changes
from sessions.formatting.wording import one_line, printable, question
from tui.form.offers import METHOD_SUMMARIES, REWARD_SUMMARIES, Answers, models_for, paths_like, rewards_for
from tui.widgets.columns import fitted
from tui.widgets.jobs import Job
from tui.widgets.language import language, say
from tui.widgets.options import Options
from tui.widgets.page import Page

# Each step's title, and what may be typed in it.
STEPS = {
    "source": ("Which data?", "a file, a folder, or a hub data set"),
    "method": ("Which method?", "type to narrow the list"),
    "model": ("Which model?", "type to narrow the list, or give a hub id or a folder"),
    "teacher": ("Which teacher?", "type to narrow the list, or give a hub id or a folder"),
    "rewards": ("Which rewards?", "or your own, as file.py:function"),
}
_DONE = "\0done"


class FromData(Page[tuple[Path, Settings]]):
    BINDINGS = [
        Binding("enter", "choose", "choose", priority=True),
        Binding("down", "move(1)", "move", key_display="↑↓", priority=True),
        Binding("up", "move(-1)", show=False, priority=True),
        Binding("tab", "complete", show=False, priority=True),
        Binding("escape", "back", "back"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._answers, self._trail, self._problem = Answers(), ["source"], ""
        self._job: Job[Survey] | None = None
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
        if self._step == "source" and self._highlighted:
            self._type(self._highlighted)

    def action_back(self) -> None:
        if len(self._trail) == 1:
            self.dismiss()
            return
        self._trail.pop()
        self._problem = ""
        self._type(self._answers.source * (self._step == "source"))

    def action_choose(self) -> None:
        self.catch_up()
        answers, chosen, step, self._problem = self._answers, self._highlighted, self._step, ""
        if not chosen:
            return
        if step == "source" and chosen.endswith("/") and chosen != self._entry.value:
            self._type(chosen)
        elif step == "source":
            source = answers.source = anchor_changes({"data.source": chosen}, Path.cwd())["data.source"]
            self._job = Job(self, lambda control: [survey(source, control)])
            self._go_on()
        elif step == "rewards" and chosen != _DONE:
            answers.rewards = [each for each in answers.rewards if each != chosen] + [chosen] * (
                chosen not in answers.rewards
            )
            self._type("")
        else:
            if step == "method":
                answers.teacher, answers.rewards = "", []
            if step != "rewards":
                setattr(answers, step, chosen)
            self._go_on()

    def situation(self) -> object:
        listed = self._step, self._entry.value, list(self._answers.rewards), self._job and self._job.is_done
        if (listed, language()) != self._listed:
            self._listed = listed, language()
            self._list.set_options(self._options())
            enabled = [index for index, option in enumerate(self._list.options) if not option.disabled]
            self._list.highlighted = enabled[0] if enabled else None
        return listed, self._problem, self._highlighted

    def draw(self) -> Text:
        title, hint = STEPS[self._step]
        self.frame.border_title = f"{say('New run from my data')} · {say(title)}"
        self._entry.placeholder, job, found = say(hint), self._job, self._survey
        if self._step == "source" or job is None:
            return Text(say("JSON, JSONL, CSV, Parquet, or a folder of images. Tab completes a path."), "dim")
        if found is None:
            return Text(printable(job.error), "bold red") if job.error else Text(say("Reading the data…"), "italic")
        width, fit = self.app.size.width - 5, self._fit
        lines = [
            Text(
                say(
                    "{name}: {rows} rows, with the columns {columns}",
                    name=one_line(Path(self._answers.source).name),
                    rows=found.rows,
                    columns=one_line(", ".join(found.columns)),
                ),
                "bold",
            ),
            Text(one_line("   ".join(f"{say(role)} ← {column}" for role, column in fit.roles.items())), "cyan"),
            fitted(Text(f"{say('first row')}: {one_line(question(fit.prompt)[:width])}"), width),
            *(fitted(Text(f"  → {one_line(target[:width])}", "dim"), width) for target in fit.targets),
            Text(one_line(" · ".join(getattr(self._answers, step) for step in self._trail[1:-1])), "bold"),
            Text(printable(self._problem), "bold red"),
        ]
        return Text("\n").join(filter(None, lines))

    @property
    def _step(self) -> str:
        return self._trail[-1]

    @property
    def _highlighted(self) -> str | None:
        return self._list.highlighted_option.id if self._list.highlighted_option else None

    @property
    def _survey(self) -> Survey | None:
        return self._job.items[0] if self._job and self._job.items else None

    @property
    def _fit(self) -> Fit:
        assert self._survey
        method = self._highlighted if self._step == "method" else self._answers.method
        return self._survey.fits.get(method or "") or next(iter(self._survey.fits.values()))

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
            self._problem = str(error)

    def _options(self) -> list[Option]:
        typed, found, chosen = self._entry.value.strip(), self._survey, self._answers.rewards

        def option(value: str, label: str = "", remark: str = "", is_disabled: bool = False) -> Option:
            return Option(
                Text.assemble((one_line(label or value).ljust(16), "cyan"), (f" {one_line(remark)}", "dim")),
                value,
                is_disabled,
            )

        if self._step == "source":
            paths = paths_like(typed)
            own = [option(typed, remark=say("use this"))] if typed and typed not in paths else []
            return [*map(option, paths), *own]
        if found is None:
            return []
        if self._step == "method":
            fitting = [option(name, remark=say(METHOD_SUMMARIES.get(name, ""))) for name in found.fits if typed in name]
            needs = {
                name: say(METHODS[name].needs.rows)
                if METHODS[name].needs.images or "images" not in why
                else say("rows without images")
                for name, why in found.misfits.items()
            }
            return fitting + [
                option(name, remark=say("needs {what}", what=what), is_disabled=True) for name, what in needs.items()
            ]
        if self._step != "rewards":
            models = [name for name in models_for(self._fit) if typed.lower() in name.lower()]
            return [
                *map(option, models),
                *([option(typed, remark=say("use this"))] if typed and typed not in models else []),
            ]
        names = [name for name in dict.fromkeys([*rewards_for(self._fit), *chosen]) if typed in name]
        names += [typed] * (":" in typed and typed not in names)
        listed = [
            option(name, f"{'✓' if name in chosen else ' '} {name}", say(REWARD_SUMMARIES.get(name, "")))
            for name in names
        ]
        return [option(_DONE, say("Go on to the check"))] * bool(chosen and not typed) + listed
