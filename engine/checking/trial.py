"""Takes a run's first steps at a learning rate of 0, which shows what it would sample and how long it would take."""

import math
import time
from contextlib import closing
from dataclasses import dataclass, field, replace
from statistics import fmean

from engine.core.control import Control, HeldOutKeeper, Relay, Unshown
from engine.core.errors import InputError, RewardError
from engine.core.events import Event, GroupsUpdated, Notice, Progress
from engine.core.records import Group, Rollout
from engine.core.state import State
from engine.data.dataset import Dataset, load_dataset
from engine.methods.metrics import rollout_metrics
from engine.rewards.scorer import Scorer
from engine.settings import Settings
from engine.settings.keys import Changes
from engine.settings.loading import changed
from engine.training.step import LanguageTrainer

_ROWS_EVALUATED, _ROWS_WITH_IMAGES_EVALUATED, _RESPONSES_SCORED = 16, 4, 16


@dataclass(frozen=True)
class Responses:
    """Of the rows' own, which SFT would teach: their mean reward, and their lengths in tokens."""

    reward: float | None = None
    lengths: list[int] = field(default_factory=list)


class _Counting(Relay):
    """Tells how many groups are written, and keeps back the rest of what a step shows."""

    def __init__(self, control: Control, activity: str, done: int, total: int) -> None:
        super().__init__(control)
        self._activity, self._done, self._total, self._told = activity, done, total, -1
        self._tell(0)

    def emit(self, event: Event) -> None:
        if isinstance(event, GroupsUpdated):
            self._tell(sum(all(each.finish for each in group.rollouts) for group in event.groups))
        elif isinstance(event, Notice) or (isinstance(event, Progress) and event.is_loading):
            super().emit(event)

    def _tell(self, written: int) -> None:
        if written > self._told:
            self._told = written
            super().emit(Progress(self._activity, self._done + written, self._total))


class Trial:
    """The weights never change, and nothing is stored. `state` is a checkpoint to begin at."""

    def __init__(self, settings: Settings, control: Control, state: State | None = None) -> None:
        still: Changes = {"train.learning_rate": 0.0, "train.min_learning_rate": 0.0}
        # Dynamic sampling would hide the groups that tie.
        still |= {"method.dynamic_sampling": False} if settings.method.most_rounds > 1 else {}
        self.settings, self._control = changed(settings, still), control
        self._trainer = LanguageTrainer(self.settings, control)
        if state:
            self._trainer.restore(state)
        self._start, self._seconds = self._trainer.state(), list[float]()
        self.rows, self.groups = self._trainer.rows, list[Group]()

    @property
    def seconds_per_step(self) -> float:
        return fmean(self._seconds)

    def draw(self, count: int) -> None:
        """Whole steps, until there are that many `groups`."""
        while len(self.groups) < count:
            began = time.perf_counter()
            self.groups += self._step("sampling groups", len(self.groups), count)
            self._seconds.append(time.perf_counter() - began)

    def draw_again(self, count: int, limit: int) -> list[Group]:
        """The first groups with another completion limit. They draw the same random numbers, so each goes on."""
        self._trainer.restore(self._start)
        self._trainer.configure(changed(self.settings, {"method.max_completion_length": limit}))
        groups = list[Group]()
        while len(groups) < count:
            groups += self._step("sampling longer completions", len(groups), count)
        return groups

    def evaluate(self) -> tuple[list[Group], float]:
        """The groups of a few held-out rows, and the seconds that all of them would take."""
        dataset = self._trainer.dataset
        if not (rows := len(dataset.held_out.indices)):
            return [], 0.0
        tried = min(rows, _ROWS_WITH_IMAGES_EVALUATED if dataset.has_images else _ROWS_EVALUATED)
        few, began = replace(dataset.held_out, indices=dataset.held_out.indices[:tried]), time.perf_counter()
        groups = self._evaluated(replace(dataset, held_out=few), _Counting(self._control, "timing an evaluation", 0, 0))
        return groups, (time.perf_counter() - began) * rows / tried

    def sample(self, dataset: Dataset, rows: list[int], limit: int) -> list[Group]:
        """Groups of any dataset's training rows, as a step would draw them, but without the cost of its gradient."""
        sampling = self.settings.method.sampling
        assert sampling
        as_a_step = {"train.eval_samples": sampling.copies, "train.eval_temperature": None}
        self._trainer.configure(changed(self.settings, as_a_step | {"train.eval_max_length": limit}))
        chosen = replace(dataset, held_out=replace(dataset.train, indices=rows))
        return self._evaluated(chosen, Unshown(self._control))

    def responses(self, sft: Settings) -> Responses:
        """As that run would read them. There are none if it could not, or if the rewards cannot score them."""
        try:
            rows = load_dataset(sft.pinned_data, Control(), sft.method).train
            indices = rows.indices[:: math.ceil(len(rows.indices) / _RESPONSES_SCORED)]
            examples, groups = [rows.examples[index] for index in indices], []
            for number, each in enumerate(examples):
                text = each.responses[0].text
                rollout = Rollout(text, self._trainer.policy.chat.encode_text(text), [], "stop")
                groups.append(Group(1, number, each.prompt, each.answer, each.bucket, each.columns, [rollout]))
            with closing(Scorer(sft, self.rows)) as scorer:
                shown = scorer.judges.show(groups, map(rows.examples.load_images, examples))
                reward = rollout_metrics(scorer.score(shown, self._control))["reward"]
        except (InputError, RewardError):
            return Responses()
        return Responses(reward, [group.rollouts[0].length for group in groups])

    def close(self) -> None:
        self._trainer.close()

    def _evaluated(self, dataset: Dataset, control: Control) -> list[Group]:
        self._trainer.dataset = dataset
        self._trainer.evaluate(keeper := HeldOutKeeper(control))
        return keeper.groups

    def _step(self, activity: str, done: int, count: int) -> list[Group]:
        size = self.settings.train.batch_size
        return self._trainer.step(_Counting(self._control, activity, done, size * math.ceil(count / size))).groups
