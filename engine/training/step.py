"""What every trainer of a language model has: data, a policy, an optimiser, and a state to save."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import mlx.core as mx

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice, Progress
from engine.core.randomness import Key
from engine.core.records import Group, Metrics, Question, Rollout, StepResult
from engine.core.state import State
from engine.data.examples import Examples, load_dataset
from engine.data.feed import Feed
from engine.data.fingerprints import model_fingerprints
from engine.models.loss_scaler import LossScaler
from engine.policies.choice import load_policy
from engine.policies.export import Export
from engine.policies.frozen import model_commits
from engine.settings import Settings
from engine.training.optimizer import Optimizer
from engine.training.schedule import learning_rate
from engine.training.trying import answer_both_ways

Prepared = TypeVar("Prepared")
_SMALLER_IMAGES = ", or give images fewer tokens with data.max_pixels or data.image_splitting = false"


class LanguageTrainer(ABC):
    # The settings for which a row may be too long.
    length_limits: tuple[str, ...] = ("max_prompt_length",)

    def __init__(self, settings: Settings, control: Control) -> None:
        self._settings, self._steps_done = settings, 0
        try:
            # Whatever is quick to check comes before the model, which may be a long download.
            control.emit(Progress("reading the data"))
            self._dataset = load_dataset(settings.pinned_data, control, settings.method)
            self._feed = Feed(self._dataset, settings.seed, settings.curriculum)
            self._check_data(settings)
            self._before_loading(control)
            self.policy = load_policy(settings, control, self._dataset.has_images)
            self._load_other_models(control)
            self.fingerprints = {"data.source": self._dataset.fingerprints, **model_fingerprints(settings)}
            self.commits = model_commits(settings)
            if self._dataset.commit:
                self.commits[settings.data.hub_key] = self._dataset.commit
        except BaseException:
            self.close()
            raise
        self._optimizer = Optimizer(self.policy)

    @abstractmethod
    def step(self, control: Control) -> StepResult: ...

    @abstractmethod
    def evaluate(self, control: Control) -> Metrics | None: ...

    def state(self) -> State:
        values = {"step": self._steps_done, "feed": self._feed.state(), "with_images": self._dataset.has_images}
        if self.policy.loss_scaler:
            values["loss_scaler"] = self.policy.loss_scaler.state()
        if not (costs := self.policy.budget.costs).is_known:  # Measured again, it could give another plan.
            values["bytes_per_token"] = costs.per_token
        return State(self._optimizer.state(), values)

    def restore(self, state: State) -> None:
        self._optimizer.restore(state.arrays)
        self._feed.restore(state.values["feed"])
        self._steps_done = state.values["step"]
        if per_token := state.values.get("bytes_per_token"):
            budget = self.policy.budget
            self.policy.budget = replace(budget, costs=replace(budget.costs, per_token=per_token))
        if self.policy.loss_scaler:
            self.policy.loss_scaler = LossScaler(**state.values.get("loss_scaler", {}))

    def configure(self, settings: Settings) -> None:
        self._check_data(settings)
        self._feed.configure(settings.curriculum)
        self.policy.configure(settings)
        self._settings = settings

    def export(self, folder: Path) -> Metrics:
        return Export(self.policy, self._optimizer.master, folder).as_trained()

    @staticmethod
    def export_state(settings: Settings, state: State, folder: Path, control: Control) -> Metrics:
        return stored_export(settings, state, folder, control).as_trained()

    def answer(self, question: Question, control: Control) -> list[Rollout]:
        return answer_both_ways(self.policy, self._settings, question, control)

    def close(self) -> None:
        mx.clear_cache()

    def _check_data(self, settings: Settings) -> None:  # noqa: B027 (most methods need no more than their columns)
        """Refuse settings that need something which a row lacks."""

    def _before_loading(self, control: Control) -> None:
        if self._settings.rewards:
            control.emit(Notice(f"{self._settings.method.name} samples no rewards, so [[rewards]] is not used."))

    def _load_other_models(self, control: Control) -> None:  # noqa: B027 (most methods have none)
        """A reference, a teacher or a reward model."""

    def _draw(
        self, prepare: Callable[[Examples, int, Key], Prepared | None], control: Control
    ) -> tuple[list[Prepared], int]:
        """The next step's rows, and how many were passed over because `prepare` found them too long."""
        settings, examples, step = self._settings, self._dataset.train.examples, self._steps_done + 1
        limits = " or ".join(f"data.{name}" for name in self.length_limits)
        drawn: list[Prepared] = []
        skipped = 0
        for group in range(settings.train.batch_size):
            for index in self._feed.candidates(step, group):
                if prepared := prepare(examples, index, (settings.seed, "sample", step, group)):
                    drawn.append(prepared)
                    break
                skipped += 1
            else:
                sizes = " and ".join(str(getattr(settings.data, name)) for name in self.length_limits)
                raise InputError(
                    f"{limits}: no prompt to draw from in {settings.data.source} fits in {sizes} tokens. "
                    f"Raise it{_SMALLER_IMAGES if examples.has_images else ''}."
                )
        if skipped:
            control.emit(Notice(f"Rows longer than {limits} are skipped, and counted in skipped_rows."))
        return drawn, skipped

    def _finish_step(self, metrics: Metrics, groups: list[Group], skipped: int) -> StepResult:
        for group in groups:
            if group.bucket:
                self._feed.bandit.observe(group.bucket, self._success(group))
        self._steps_done += 1
        common = {
            "learning_rate": learning_rate(self._settings.train, self._steps_done),
            "skipped_rows": skipped,
            "buckets": self._feed.bucket_metrics(),
        }
        return StepResult(metrics | common, groups)

    def _success(self, group: Group) -> float | None:
        return None


def stored_export(settings: Settings, state: State, folder: Path, control: Control) -> Export:
    policy = load_policy(settings, control, with_images=state.values.get("with_images", False))
    optimizer = Optimizer(policy)
    optimizer.restore(state.arrays)
    return Export(policy, optimizer.master, folder)
