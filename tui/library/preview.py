"""What a preset or a saved session is, before it is started."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.widgets import Static

from engine.core.errors import InputError
from engine.core.records import Metrics
from engine.settings import Settings
from engine.settings.loading import load_settings, other_models
from presets import Preset
from sessions.analysis.wording import number, one_line, printable
from sessions.store.session import RunState, Session
from sessions.store.sweep import Sweep
from tui.library.pane import Entry
from tui.widgets.language import say

_SHOWN_FIGURES = {
    **{"reward": "reward", "cer": "CER", "loss": "loss", "accuracy": "accuracy"},
    **{"episode_return": "return", "exact_expected_reward": "expected reward"},
}


class Preview(Static):
    # Why a run could not start stays up until a key is pressed, however the list changes beneath it.
    holds_error = False

    def show(self, entry: Entry | None) -> None:
        if entry is None or self.holds_error:
            return
        self.border_title = Text(f"{say('Preview')} · {one_line(entry.name)}")
        self.border_subtitle = say("enter sets it up")
        try:
            if isinstance(entry, Sweep):
                self.update(self._sweep(entry))
            else:
                self.update(_preset(entry) if isinstance(entry, Preset) else self._session(entry))
        except (InputError, OSError) as error:
            self.show_error(str(error))

    def show_error(self, error: str) -> None:
        self.border_subtitle = ""
        self.update(Text(printable(error), "bold red"))

    def _sweep(self, sweep: Sweep) -> RenderableType:
        self.border_subtitle = say("enter resumes it · v compares its runs")
        states = {one_line(session.folder.name): _place(session) for session in sweep.sessions}
        return _table({"sweep": ", ".join(sweep.varied), **states, "folder": str(sweep.folder)})

    def _session(self, session: Session) -> RenderableType:
        status, settings, evaluations = session.status(), session.settings, list(session.evaluations.rows())
        is_finished = status.state is RunState.FINISHED
        self.border_subtitle = say("enter opens it") if is_finished else say("enter resumes it · o only looks")
        facts = {"state": _place(session)}
        if status.reason and not is_finished:
            facts["why"] = status.reason
        if origin := session.fork_point:
            facts["fork of"] = say("{name} at step {step}", name=origin[0].name, step=origin[1])
        if evaluations:
            facts["held-out"] = _change(evaluations[0], evaluations[-1])
        return _table(facts | _summary(settings) | {"folder": str(session.folder)})


def _place(session: Session) -> str:
    state, steps = say(session.status().state), session.settings.train.steps
    return say("{state} at step {step} of {steps}", state=state, step=session.steps_done, steps=steps)


def _preset(preset: Preset) -> RenderableType:
    summary, _, details = preset.description.partition("\n\n")
    facts = _table(_summary(load_settings(preset.path)))
    return Group(Text(printable(summary), "bold"), facts, Text(f"\n{printable(details)}"))


def _change(first: Metrics, last: Metrics) -> str:
    names = [key for key in _SHOWN_FIGURES if key in first and key in last]
    changes = ", ".join(f"{_SHOWN_FIGURES[key]} {number(first[key])} → {number(last[key])}" for key in names)
    edited = ", under edited rewards" if first["reward_version"] != last["reward_version"] else ""
    return f"{changes} by step {last['step']}{edited}"


def _summary(settings: Settings) -> dict[str, str]:
    method, train = settings.method, settings.train
    alone = {"method": f"{method.name} on {settings.subject}, rate {train.learning_rate:g}", "steps": str(train.steps)}
    facts = (_of_model(settings) if method.needs.model else alone) | {
        "rewards": ", ".join(f"{name} × {weight:g}" for name, weight in settings.reward_weights),
        "sweep": "; ".join(f"{key}: {', '.join(map(str, values))}" for key, values in (settings.sweep or {}).items()),
    }
    return {name: value for name, value in facts.items() if value}


def _of_model(settings: Settings) -> dict[str, str]:
    method, train, lora = settings.method, settings.train, settings.lora
    bandit = (
        f", {settings.curriculum.mode} bandit"
        if settings.curriculum and "curriculum.mode" not in (settings.sweep or {})
        else ""
    )
    weights = f"LoRA rank {lora.rank}" if lora.rank else "all weights"
    sides = (" on vision and language" if lora.language else " on vision") if lora.vision else ""
    plural = "s" * (train.batch_size > 1)
    batch = (
        f"prompt{plural} × {method.sampling.copies} completions"
        if method.scores_samples and method.sampling
        else f"row{plural}"
    )
    return {
        "model": settings.model.name,
        **{key.removeprefix("method.").replace("_", " "): name for key, name in other_models(settings).items()},
        "data": settings.data.source + bandit,
        "method": f"{method.name}, {weights}{sides}, rate {train.learning_rate:g}",
        "steps": f"{train.steps}, of {train.batch_size} {batch}",
    }


def _table(facts: dict[str, str]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in facts.items():
        table.add_row(Text(say(name)), Text(one_line(value)))
    return table
