"""What a preset or a saved session is, before it is started. A session shows its own curves."""

from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container
from textual.widgets import Static

from engine.core.errors import InputError, Message
from engine.settings import Settings
from engine.settings.loading import other_models
from presets import Preset
from sessions.compare.summary import Summary
from sessions.editing.earlier_runs import load_run_settings
from sessions.formatting.wording import describe_size, interval, number, one_line, printable
from sessions.store.scores import PASS_AT_1, Score
from sessions.store.session import RunState, Session
from sessions.store.sweep import Sweep
from tui.curves.plot import Curve, CurvePlot, Marks
from tui.history import NO_PASS_AT_1, Series
from tui.library.table import FIGURES, Row
from tui.widgets.language import language, say
from tui.widgets.text import error_text


@dataclass(frozen=True)
class Start:
    """A way to a new run that is not a preset. `action` is the app's."""

    action: str
    key: str
    title: str
    description: str


STARTS = (
    Start(
        "from_data",
        "n",
        Message("New run from my data"),
        Message(
            "Pick a file of your own. Tiller proposes its columns, a model and a reward, "
            "and checks that the model can learn before anything trains."
        ),
    ),
    Start(
        "from_task",
        "T",
        Message("New run on a task"),
        Message("Pick from a hundred tasks that need no data. Each brings its problems, its levels and its reward."),
    ),
)


class Preview(Container):
    # Why a run could not start stays up until a key is pressed, however the list changes beneath it.
    holds_error = False

    def __init__(self) -> None:
        super().__init__(classes="pane")
        self.text, self._plots = Static(), [CurvePlot(), CurvePlot()]
        self._curves = Container(*self._plots, id="previewed-curves")
        self._shown: object = object()

    def compose(self) -> ComposeResult:
        yield from (self.text, self._curves)

    def show(self, entry: Preset | Start | Row | None) -> None:
        entry = entry or STARTS[0]
        about = (entry.run.folder, entry.summaries) if isinstance(entry, Row) else entry
        if self.holds_error or self._shown == (about, language()):
            return
        self._shown, self._curves.display = (about, language()), False
        name = say(entry.title) if isinstance(entry, Start) else (entry.run if isinstance(entry, Row) else entry).name
        self.border_title, self.border_subtitle = Text(f"{say('Preview')} · {one_line(name)}"), say("enter sets it up")
        try:
            if not isinstance(entry, Row):
                self.text.update(_preset(entry) if isinstance(entry, Preset) else Text(say(entry.description)))
            elif isinstance(entry.run, Sweep):
                self._show_sweep(entry.run)
            else:
                self._show_session(entry.summaries[0])
        except (InputError, OSError) as error:
            self.show_error(str(error))

    def show_error(self, error: str) -> None:
        self.border_subtitle, self._shown, self._curves.display = "", object(), False
        self.text.update(error_text(error))

    def _show_sweep(self, sweep: Sweep) -> None:
        self.border_subtitle = say("enter resumes it · v compares its runs")
        states = {session.folder.name: _place_of(session) for session in sweep.sessions}
        self.text.update(_table({"sweep": ", ".join(sweep.varied), **states, "folder": str(sweep.folder)}))

    def _show_session(self, summary: Summary) -> None:
        self.text.update(_table(_session_facts(summary)))
        is_finished = summary.status.state is RunState.FINISHED
        hint = say("enter attaches to it · o only looks" if summary.is_live else "enter resumes it · o only looks")
        self.border_subtitle = say("enter opens it") if is_finished else hint
        trained, held_out = summary.training_figure, summary.held_out.figure
        self._curves.display = bool(summary.training)
        _draw(self._plots[0], say(FIGURES.get(trained, trained)), summary.training, summary.step, False)
        title = f"{say('held-out')} {say(FIGURES.get(held_out, held_out))}"
        points = [(point.step, point.value) for point in summary.held_out.points]
        _draw(self._plots[1], title, points, summary.step, held_out in ("pass@1", "accuracy"))


def _draw(plot: CurvePlot, title: str, points: list[tuple[int, float]], last_step: int, is_rate: bool) -> None:
    plot.display = bool(points)
    plot.show(Curve(title, [Series.of(points)], is_rate), Marks(last_step))


def _preset(preset: Preset) -> RenderableType:
    summary, *details = map(say, preset.description.split("\n\n"))
    facts = _settings_facts(load_run_settings(preset.path))
    return Group(Text(printable(summary), "bold"), *(Text(printable(each)) for each in details), Text(), _table(facts))


def _table(facts: dict[str, str]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in facts.items():
        if value:
            table.add_row(Text(one_line(say(name))), Text(one_line(value)))
    return table


def _place_of(session: Session) -> str:
    state, steps = say(session.status().state), session.settings.train.steps
    return say("{state} at step {step} of {steps}", state=state, step=session.steps_done, steps=steps)


def _session_facts(summary: Summary) -> dict[str, str]:
    session, status = summary.session, summary.status
    facts = {"state": _place_of(session), "note": summary.note}
    if status.state is not RunState.FINISHED:
        facts["why"] = say(status.reason)
    if origin := session.fork_point:
        facts["fork of"] = say("{name} at step {step}", name=origin[0].name, step=origin[1])
    facts |= _held_out_facts(summary) | _settings_facts(session.settings)
    return facts | {"size": describe_size(summary.size), "folder": str(session.folder)}


def _held_out_facts(summary: Summary) -> dict[str, str]:
    if not (last := summary.last):
        return {}
    scores, best = summary.held_out, summary.best or last
    evaluations = {row["step"]: row for row in summary.session.evaluation_rows()}

    def figure(score: Score) -> str:
        overall = scores.figure == PASS_AT_1 and evaluations.get(score.step, {}).get("overall_pass_at_1")
        return interval(overall, ".2f") if overall else number(score.value)

    name = say(FIGURES.get(scores.figure, scores.figure)) + (f" ({scores.success})" if scores.success else "")
    values = {"value": figure(last), "step": last.step, "best": figure(best), "best_step": best.step}
    said = say("{name} {value} at step {step}, best {best} at {best_step}", name=name, **values)
    has_no_rule = evaluations.get(last.step, {}).get("success", "") is None
    return {"held-out": said, "": say(NO_PASS_AT_1) if has_no_rule else ""}


def _settings_facts(settings: Settings) -> dict[str, str]:
    method, train = settings.method, settings.train
    rate = say("rate {rate:g}", rate=train.learning_rate)
    alone = {"method": f"{method.name}, {say(settings.subject)}, {rate}", "steps": str(train.steps)}
    return (_of_model(settings, rate) if method.needs.model else alone) | {
        "rewards": ", ".join(f"{name} × {weight:g}" for name, weight in settings.reward_weights),
        "sweep": "; ".join(f"{key}: {', '.join(map(str, values))}" for key, values in (settings.sweep or {}).items()),
    }


def _of_model(settings: Settings, rate: str) -> dict[str, str]:
    method, train, lora, curriculum = settings.method, settings.train, settings.lora, settings.curriculum
    has_one_bandit = curriculum and "curriculum.mode" not in (settings.sweep or {})
    bandit = f", {say('{mode} bandit', mode=curriculum.mode)}" if curriculum and has_one_bandit else ""
    weights = [say("LoRA rank {rank}", rank=lora.rank) if lora.rank else say("all weights")]
    if lora.vision:
        weights.append(say("vision and language" if lora.language else "vision only"))
    counts = {"steps": train.steps, "rows": train.batch_size, "copies": method.sampling and method.sampling.copies}
    if method.scores_samples:
        steps = say("{steps}, each of {rows} × {copies} completions", **counts)
    else:
        steps = say("{steps}, in batches of {rows}", **counts)
    others = {key.removeprefix("method.").replace("_", " "): name for key, name in other_models(settings).items()}
    return {
        "model": settings.model.name,
        **others,
        "data": settings.data.label + bandit,
        "method": ", ".join([method.name, *weights, rate]),
        "steps": steps,
    }
