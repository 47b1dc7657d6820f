"""Ranks the library's tasks by how learnable they are for a model: by the share of its groups that do not tie.

It samples by successive halving. Every task gets two groups, and each round doubles those of the better half.
"""

import math
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from engine.core.control import Control
from engine.core.errors import InputError, rewards_as_input
from engine.core.events import Notice, Progress
from engine.core.intervals import wilson_interval
from engine.core.records import Group, Metrics
from engine.data.dataset import Dataset, load_dataset
from engine.library.catalogue import TaskInfo
from engine.settings import Settings
from engine.settings.keys import Changes, with_changes
from engine.settings.library import PREFIX
from engine.settings.loading import anchor_changes, validate
from presets import with_bundled_paths
from sessions.editing.earlier_runs import with_sessions_as_adapters
from sessions.new import models
from sessions.new.recipe import ROOM_TO_REASON, limit_for, without_thinking
from sessions.new.tasks import shots_for, training_command
from sessions.results.learnability import figures_of, solved

if TYPE_CHECKING:
    from engine.checking.trial import Trial

LEARNABLE, GUESSING, TIED, SOLVED, UNSAMPLED = VERDICTS = "learnable", "guessing", "tied", "solved", "unsampled"
# How many groups a task has after each round.
_ROUNDS = (2, 4, 8, 16, 32)
_FEWEST_KEPT, _GROUPS_AT_ONCE = 3, 8
# A task whose first this many groups all tie gets no more.
_MOST_TIED = 16
# A task has many answers if a guess is right more rarely than this.
_LEAST_CHANCE = 0.05


@dataclass
class _Candidate:
    """One level of a task. `rows` are those that it has yet to sample."""

    task: TaskInfo
    levels: list[int]
    rows: list[int] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)
    dataset: Dataset | None = None
    groups: list[Group] = field(default_factory=list)
    figures: Metrics = field(default_factory=dict)

    @property
    def untied(self) -> Metrics | None:
        return wilson_interval(1 - self.figures["tied_fraction"], len(self.groups)) if self.groups else None

    @property
    def chance(self) -> float:
        """That another problem's answer is right for this one."""
        pairs = sum(count * (count - 1) for count in Counter(self.answers).values())
        return pairs / max(1, len(self.answers) * (len(self.answers) - 1))

    @property
    def verdict(self) -> str:
        if not self.groups:
            return UNSAMPLED
        if solved(self.figures):
            return SOLVED
        if self.figures["tied_fraction"] == 1:
            return TIED
        beats_chance = self.chance < _LEAST_CHANCE or self.figures["pass_at_1"]["low"] > self.chance
        return LEARNABLE if beats_chance else GUESSING

    @property
    def promise(self) -> tuple[float, float]:
        """The share of untied groups, less the part that guessing would give, and then the whole share."""
        if not (self.untied and (passed := self.figures["pass_at_1"]["value"])):
            return 0.0, 0.0
        return self.untied["value"] * max(0.0, 1 - self.chance / passed), self.untied["value"]

    @property
    def standing(self) -> tuple[int, float, float]:
        """By the low end of the interval, so that two lucky groups do not outrank many good ones."""
        untied = self.untied or {"low": 0.0, "value": 0.0}
        return VERDICTS.index(self.verdict), -untied["low"], -untied["value"]


class Ranking:
    def __init__(self, tasks: list[TaskInfo], model: str, changes: Changes, control: Control) -> None:
        if not model:
            raise InputError("Name the model to rank the tasks for: a hub id or a folder.")
        self._model, self._own_changes, self._control = model, changes, control
        anchored = anchor_changes(changes | {"model.name": model}, Path.cwd())
        self._changes = with_sessions_as_adapters(anchored)
        self._name = self._changes["model.name"]
        models.look_up(self._name, control)
        # The shortest come first, so that an interruption finds the most measured.
        tasks = sorted(tasks, key=lambda task: len(task.question + task.answer))
        self._candidates = [_Candidate(task, list(task.levels)) for task in tasks]
        settings = self._settings(self._candidates)
        if wanted := settings.data.levels:
            levels = ([level for level in task.levels if level in wanted] for task in tasks)
            self._candidates = [_Candidate(task, own) for task, own in zip(tasks, levels, strict=True) if own]
            if not self._candidates:
                raise InputError(f"data.levels: none of these tasks has a level among {wanted}.")
        if not settings.method.compares_completions:
            raise InputError(f"method.name: {settings.method.name} samples no groups to rank by. Use a group method.")
        self._sampled = 0

    def measure(self) -> bool:
        """Whether it came to the end. Ctrl-C ends it early, and keeps what was measured."""
        try:
            self._play_rounds()
        except KeyboardInterrupt:
            if not self._sampled:
                raise
            self._control.emit(Notice(f"Interrupted. The ranking is by the {self._sampled} groups so far."))
            return False
        return True

    def results(self) -> list[Metrics]:
        """For each task, its most learnable level. The best task is first."""
        best: dict[str, _Candidate] = {}
        for each in sorted(self._candidates, key=lambda each: (each.standing, -each.levels[0])):
            best.setdefault(each.task.name, each)
        return [self._as_json(each) for each in best.values()]

    def _play_rounds(self) -> None:
        from engine.checking.trial import Trial  # Loads MLX.

        kept = list(self._candidates)
        with rewards_as_input(), closing(Trial(self._load(kept), self._control)) as trial:
            for place, size in enumerate(_ROUNDS):
                kept = self._play_round(trial, kept, place)
                kept = [each for each in kept if each.promise[1] or size < _MOST_TIED]
                kept = sorted(kept, key=lambda each: each.promise, reverse=True)[: _half(len(kept))]

    def _play_round(self, trial: "Trial", waiting: list[_Candidate], place: int) -> list[_Candidate]:
        """Those that stay in. A level that is solved gives way to the next, as it would in a run."""
        staying = list[_Candidate]()
        while waiting:
            planned = self._planned(staying + waiting, place)
            for each in waiting:
                while each.rows and (lacking := _ROUNDS[place] - len(each.groups)) > 0:
                    self._control.emit(Progress("sampling groups", self._sampled, planned))
                    self._sample(trial, each, min(lacking, _GROUPS_AT_ONCE))
            staying += [each for each in waiting if each.verdict not in (SOLVED, UNSAMPLED)]
            climbing = [each for each in waiting if each.verdict == SOLVED and each.levels[1:]]
            if waiting := [_Candidate(each.task, each.levels[1:]) for each in climbing]:
                self._load(waiting)
                self._candidates += waiting
        return staying

    def _sample(self, trial: "Trial", candidate: _Candidate, count: int) -> None:
        assert candidate.dataset
        least = 0 if self._changes.get("data.shots", 1) else ROOM_TO_REASON
        limit = self._changes.get("method.max_completion_length") or limit_for(self._name, candidate.answers, least)
        rows, candidate.rows = candidate.rows[:count], candidate.rows[count:]
        # A row that is too long for the model gives no group.
        if new := trial.sample(candidate.dataset, rows, limit):
            groups = candidate.groups + new
            candidate.groups, candidate.figures = groups, figures_of(trial.settings, groups)
            self._sampled += len(new)

    def _planned(self, candidates: list[_Candidate], place: int) -> int:
        """The groups that there will be in the end, if no task climbs or drops out."""
        total = self._sampled + sum(max(0, _ROUNDS[place] - len(each.groups)) for each in candidates)
        count = len(candidates)
        for size in _ROUNDS[place:-1]:
            count = _half(count)
            total += count * size
        return total

    def _load(self, candidates: list[_Candidate]) -> Settings:
        """Gives them their problems."""
        settings = self._settings(candidates)
        dataset = load_dataset(settings.data, self._control, settings.method)
        by_name = {each.task.name: each for each in candidates}
        for index in dataset.train.indices:
            row = dataset.train.examples[index]
            candidate = by_name[row.columns["task"]]
            candidate.dataset = dataset
            candidate.rows.append(index)
            candidate.answers.append(str(row.answer))
        return settings

    def _settings(self, candidates: list[_Candidate]) -> Settings:
        """As `tiller new` would write them, in all that decides what is sampled."""
        sources = [
            {"source": PREFIX + each.task.name, "levels": each.levels[:1]}
            | ({} if "data.shots" in self._changes else {"shots": shots_for(each.task)})
            for each in candidates
        ]
        fixed = {"data.source": sources, "data.problems": _ROUNDS[-1], "data.holdout": 0, "train.general_check": False}
        changes = {"method.name": "grpo"} | without_thinking(self._name) | self._changes | fixed
        return with_bundled_paths(validate(with_changes({}, changes)))

    def _as_json(self, candidate: _Candidate) -> Metrics:
        name, verdict, figures = candidate.task.name, candidate.verdict, candidate.figures
        # The run starts where the model was measured, and has one level to climb to.
        levels = {} if candidate.levels[:2] == list(candidate.task.levels) else {"data.levels": candidate.levels[:2]}
        train = training_command(name, self._model, self._own_changes | levels, sft_first=verdict != LEARNABLE)
        return {
            "name": name,
            "level": candidate.levels[0],
            "verdict": verdict,
            "groups": len(candidate.groups),
            "untied": candidate.untied,
            "pass_at_1": figures.get("pass_at_1"),
            "chance": candidate.chance if candidate.groups else None,
            "cut_fraction": figures.get("cut_fraction"),
            "next": None if verdict in (SOLVED, UNSAMPLED) else train,
        }


def _half(count: int) -> int:
    return min(count, max(_FEWEST_KEPT, math.ceil(count / 2)))
