"""What a preset or a saved session is, before it is started."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.widgets import Static

from engine.errors import InputError
from engine.settings import Settings
from engine.settings.loading import load_settings
from presets import Preset
from sessions.session import RunState, Session
from sessions.wording import number, one_line, printable
from tui.library.pane import Entry


class Preview(Static):
    def show(self, entry: Entry | None) -> None:
        if entry is None:
            return
        self.border_title = Text(f"Preview · {one_line(entry.name)}")
        self.border_subtitle = "enter starts it"
        try:
            self.update(_preset(entry) if isinstance(entry, Preset) else self._session(entry))
        except (InputError, OSError) as error:
            self.show_error(str(error))

    def show_error(self, error: str) -> None:
        self.border_subtitle = ""
        self.update(Text(printable(error), "bold red"))

    def _session(self, session: Session) -> RenderableType:
        status, settings, evaluations = session.status(), session.settings, list(session.evaluations.rows())
        is_finished = status.state is RunState.FINISHED
        self.border_subtitle = "enter opens it" if is_finished else "enter resumes it · o only looks"
        facts = {"state": f"{status.state} at step {session.steps_done} of {settings.train.steps}"}
        if status.reason and not is_finished:
            facts["why"] = status.reason
        if evaluations:
            first, last = evaluations[0], evaluations[-1]
            facts["held-out"] = f"reward {number(first['reward'])} → {number(last['reward'])} by step {last['step']}"
            if "cer" in first and "cer" in last:
                facts["CER"] = f"{number(first['cer'], '.3f')} → {number(last['cer'], '.3f')}"
            if first["reward_version"] != last["reward_version"]:
                facts["held-out"] += ", under edited rewards"
        return _table(facts | _summary(settings) | {"folder": str(session.folder)})


def _preset(preset: Preset) -> RenderableType:
    summary, _, details = preset.description.partition("\n\n")
    facts = _table(_summary(load_settings(preset.path)))
    return Group(Text(summary, "bold"), facts, Text(f"\n{details}"))


def _summary(settings: Settings) -> dict[str, str]:
    method, train, rank = settings.method, settings.train, settings.lora.rank
    bandit = f", {settings.curriculum.mode} bandit" if settings.curriculum else ""
    weights = f"LoRA rank {rank}" if rank else "all weights"
    sides = (" on vision and language" if settings.lora.language else " on vision") if settings.lora.vision else ""
    return {
        "model": settings.model.name,
        "data": settings.data.source + bandit,
        "method": f"{method.name}, {weights}{sides}, rate {train.learning_rate:g}",
        "steps": f"{train.steps}, of {train.batch_size} prompt{'s' * (train.batch_size > 1)} × {method.num_generations} completions",
        "rewards": ", ".join(f"{reward.name} × {reward.weight:g}" for reward in settings.rewards),
    }


def _table(facts: dict[str, str]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in facts.items():
        table.add_row(name, Text(one_line(value)))
    return table
