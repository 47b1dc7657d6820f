"""What the group methods and PPO have in common: they sample completions, and score them."""

from abc import abstractmethod
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice

from engine.core.control import Control
from engine.core.errors import InputError, rewards_as_input
from engine.core.events import GroupsUpdated, Progress
from engine.core.records import Group, Metrics, StepResult
from engine.data.examples import Dataset, Examples
from engine.methods.base import REWARD_MODEL, RewardedMethod
from engine.methods.metrics import pass_at_1, rollout_metrics, spread_metrics, transcription_metrics
from engine.policies.reward_model import RewardModel
from engine.rewards.early import EarlyScoring
from engine.rewards.scorer import Known, Scorer
from engine.settings import Settings
from engine.training.collect import Task, add_token_texts, generate, prepare_task
from engine.training.step import LanguageTrainer


class RewardedTrainer(LanguageTrainer):
    def __init__(self, settings: Settings, control: Control) -> None:
        self._scorer = Scorer(settings)
        super().__init__(settings, control)

    @abstractmethod
    def _learn(self, tasks: list[Task], groups: list[Group], control: Control) -> tuple[Metrics, list[Group]]:
        """Update the policy. The groups come back with whatever that found out about them."""

    @property
    def _sampling(self) -> RewardedMethod:
        assert isinstance(self._settings.method, RewardedMethod)
        return self._settings.method

    def step(self, control: Control) -> StepResult:
        method = self._sampling
        control.emit(Progress("prompt"))
        tasks, skipped = self._draw(partial(prepare_task, self.policy), control)
        with closing(EarlyScoring(self._scorer, self._steps_done + 1, control)) as early:
            written = generate(
                self.policy,
                tasks,
                control,
                step=self._steps_done + 1,
                copies=method.num_generations,
                temperature=method.temperature,
                limit=method.max_completion_length,
                streamed=True,
                on_finished=early.add if early.rewards else None,
            )
            for task, group in zip(tasks, written.groups, strict=True):
                add_token_texts(self.policy.chat, group, task.prompt.token_ids)
            control.emit(GroupsUpdated(written.groups))
            control.emit(Progress("scoring"))
            groups = self._score(self._dataset.train.examples, tasks, written.groups, control, early.results())
        control.emit(GroupsUpdated(groups))
        metrics, groups = self._learn(tasks, groups, control)
        metrics |= rollout_metrics(groups) | spread_metrics(groups) | {"entropy": written.entropy}
        return self._finish_step(metrics, groups, skipped)

    def evaluate(self, control: Control) -> Metrics | None:
        settings, method, train, held_out = self._settings, self._sampling, self._settings.train, self._dataset.held_out
        # The keys leave out the step, so evaluations differ by the policy and not by luck.
        prepared = (
            prepare_task(self.policy, held_out.examples, index, (settings.seed, "evaluation", index))
            for index in held_out.indices
        )
        tasks = filter(None, prepared)  # A batch at a time, since each holds its pixels.
        at_once = max(1, train.batch_size * method.num_generations // train.eval_samples)
        groups: list[Group] = []
        while batch := list(islice(tasks, at_once)):
            control.emit(Progress("evaluating", len(groups), len(held_out.indices)))
            written = generate(
                self.policy,
                batch,
                control,
                step=self._steps_done,
                copies=train.eval_samples,
                temperature=method.temperature if train.eval_temperature is None else train.eval_temperature,
                limit=method.max_completion_length,
                streamed=False,
            )
            groups += self._score(held_out.examples, batch, written.groups, control)
        if not groups:
            return None
        return rollout_metrics(groups) | {
            **transcription_metrics(groups, settings.rewards, self._dataset.has_images),
            "pass_at_1": pass_at_1(groups, self._dataset.bucket_order, self._scorer.success),
            "rows": len(groups),
            "skipped_rows": len(held_out.indices) - len(groups),
        }

    def configure(self, settings: Settings) -> None:
        super().configure(settings)
        self._scorer.configure(settings)

    def close(self) -> None:
        self._scorer.close()
        super().close()

    def _score(
        self, examples: Examples, tasks: list[Task], groups: list[Group], control: Control, known: Known | None = None
    ) -> list[Group]:
        """On the first rank alone: a reward may look at the whole step, and may be costly or not repeat itself."""
        if control.ranks.rank:
            return control.ranks.gather_groups([])
        judged = self._judged(examples, tasks, groups, control)
        return control.ranks.gather_groups(self._scorer.score(judged, control, known))

    def _judged(self, examples: Examples, tasks: list[Task], groups: list[Group], control: Control) -> list[Group]:
        if self._reward_model is None:
            return groups
        judged = []
        for task, group in zip(tasks, groups, strict=True):
            control.poll()
            replies = ([{"role": "assistant", "content": rollout.completion}] for rollout in group.rollouts)
            conversations = [examples.conversation(task.example, reply) for reply in replies]
            scores = self._reward_model.score(
                conversations, task.example.tools, self._settings.train.micro_batch_tokens
            )
            pairs = zip(group.rollouts, scores, strict=True)
            judged.append(replace(group, rollouts=[replace(each, rewards={REWARD_MODEL: s}) for each, s in pairs]))
        return judged

    def _success(self, group: Group) -> float | None:
        return self._scorer.mean_success(group)

    def _before_loading(self, control: Control) -> None:
        with rewards_as_input():
            if not control.ranks.rank:
                self._scorer.load(control)

    def _load_other_models(self, control: Control) -> None:
        self._reward_model = RewardModel(self._settings, control) if self._settings.reward_model else None

    def _check_data(self, settings: Settings) -> None:
        check_answers(settings, self._dataset)


def check_answers(settings: Settings, dataset: Dataset) -> None:
    comparing = [reward.name for reward in settings.rewards if reward.needs_answer]
    for examples in (dataset.train.examples, dataset.held_out.examples):
        if comparing and examples.first_without_answer is not None:
            raise InputError(
                f"{settings.data.source}, row {examples.first_without_answer + 1}: there is no answer for the "
                f"reward '{comparing[0]}' to compare with. The columns are {', '.join(examples.column_names)}. "
                'Fill it in, or name its column under [data.columns]: answer = "…".'
            )
