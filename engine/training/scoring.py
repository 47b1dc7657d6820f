"""Gives a batch its rewards: those of the reward model, and those of `[[rewards]]`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

from engine.core.control import Control
from engine.core.errors import InputError, RewardError, rewards_as_input
from engine.core.events import GroupsUpdated, Progress
from engine.core.records import Group, Message
from engine.data.dataset import Dataset
from engine.data.examples import Examples
from engine.learners.batch import Batch
from engine.methods.advantages import is_tied
from engine.methods.base import REWARD_MODEL
from engine.models.reward_model import RewardModel
from engine.rewards.early import EarlyScoring
from engine.rewards.judge.local import READS_NO_IMAGES
from engine.rewards.process import Outcome
from engine.rewards.scorer import Scorer, blaming
from engine.rewards.success import success_candidates
from engine.rewards.unit_tests.scoring import check_tests
from engine.settings import Settings
from engine.tokens.tasks import Task

# Fewer may all be of a few prompts that the judge refuses.
_MOST_TEXTS_WITHOUT_A_VERDICT = 128


class Scoring:
    """A method that does not learn from rewards has only its held-out samples scored."""

    def __init__(self, settings: Settings) -> None:
        self.scorer, self._settings = Scorer(settings), settings
        self._reward_model: RewardModel | None = None

    def load_functions(self, dataset: Dataset, control: Control) -> None:
        self.scorer.rows = len(dataset.train.indices)
        if not control.ranks.rank:
            with rewards_as_input():
                self.scorer.load(control)

    def tools(self, control: Control) -> list[dict[str, Any]]:
        """The schemas of the environment's."""
        self.scorer.check_environment(control)
        return pool.interface(control).tools if (pool := self.scorer.pool) else []

    def load_model(self, control: Control) -> None:
        self._reward_model = RewardModel(self._settings, control) if self._settings.reward_model else None
        for judge in [] if control.ranks.rank else self._settings.judges:
            with rewards_as_input(), blaming(judge):
                self.scorer.judges.prepare(judge, control)

    def configure(self, settings: Settings) -> None:
        self.scorer.configure(settings)
        self._settings = settings

    @contextmanager
    def while_decoding(self, step: int, control: Control) -> Iterator[EarlyScoring | None]:
        # With several ranks, the first sees the others' completions only at the end.
        can_overlap = self._settings.method.needs.rewards and control.ranks.size == 1
        rewards = self.scorer.rewards_of_one_completion(control) if can_overlap else []
        with closing(EarlyScoring(self.scorer, rewards, step, control)) as early:
            yield early if rewards else None

    def score(self, batch: Batch, examples: Examples, control: Control, early: EarlyScoring | None = None) -> None:
        """Of a step."""
        if self._settings.method.needs.rewards:
            self.score_samples(batch, examples, control, early)

    def score_samples(
        self, batch: Batch, examples: Examples, control: Control, early: EarlyScoring | None = None
    ) -> None:
        """On the first rank alone: a reward may look at the whole step, and may be costly or not repeat itself."""
        control.emit(Progress("scoring"))
        known, scored = early.results() if early else None, []
        if own := self._settings.environment_reward:  # The rank that played an episode has asked its instance.
            rollouts = enumerate(rollout for group in batch.groups for rollout in group.rollouts)
            known = {own.name: {place: Outcome(each.episode["reward"], "", {}) for place, each in rollouts}}
        if not control.ranks.rank:
            groups = [
                self._with_model_scores(*each, examples, control)
                for each in zip(batch.tasks, batch.groups, strict=True)
            ]
            groups = self.scorer.judges.show(groups, [task.images for task in batch.tasks])
            scored = self.scorer.score(groups, control, known)
            self.scorer.judges.check_answers(_MOST_TEXTS_WITHOUT_A_VERDICT)
        batch.groups = control.ranks.gather_groups(scored)
        control.emit(GroupsUpdated(batch.groups))

    def apart(self) -> "closing[Scorer]":
        """With processes of its own, so that the run's rewards and environment keep their state."""
        return closing(Scorer(self._settings, self.scorer.rows))

    def score_apart(self, group: Group, turns: list[Message], scorer: Scorer, control: Control) -> Group:
        """By a scorer that is `apart`. A reward that fails gives None, and why.

        A typed prompt has no row, so a reward may lack its answer or a column.
        """
        settings, rollouts = self._settings, [replace(each, rewards={}, printed={}) for each in group.rollouts]
        for reward in settings.rewards:
            try:
                with blaming(reward):
                    scores, notes = scorer.scores_by(reward, [group], control), [""] * len(rollouts)
            except RewardError as error:
                lack = f"{reward.name} failed without the right answer. Give one to score it."
                cause = lack if group.answer is None and not reward.is_judge else str(error)
                scores, notes = [None] * len(rollouts), [cause] * len(rollouts)
            else:
                if reward.is_judge:
                    notes = [verdict.reason for verdict in scorer.judges.verdicts(reward, [group], control)]
            for rollout, score, note in zip(rollouts, scores, notes, strict=True):
                rollout.rewards[reward.name] = score
                rollout.printed |= {reward.name: note} if note else {}
        for rollout in rollouts:
            if self._reward_model:
                [score] = self._reward_model.score(
                    [[*turns, *self._reward_model.as_text(rollout.messages)]],
                    group.environment.get("tools", []),
                    settings.train.micro_batch_tokens,
                )
                rollout.rewards[REWARD_MODEL] = score
            if rollout.rewards and None not in rollout.rewards.values():
                rollout.reward = scorer.total(rollout.rewards)
        return replace(group, rollouts=rollouts)

    def success(self, group: Group) -> float | None:
        return self.scorer.mean_success(group) if self._settings.method.needs.rewards else None

    def all_tie_at_failure(self, groups: list[Group]) -> bool:
        """Then a step has nothing to learn from, and not because all is learned."""
        rivals = [[each.counted_reward for each in group.rollouts] for group in groups]
        totals = list(chain(*rivals))
        # With one completion a prompt, as under PPO, those of different prompts are compared.
        if not (self._settings.method.needs.rewards and all(map(is_tied, rivals if rivals[0][1:] else [totals]))):
            return False
        return not any(self.passed(groups))

    def passed(self, groups: list[Group]) -> list[bool]:
        """Whether any completion of each group did, or else had full marks."""
        if rule := success_candidates(self._settings).among(groups):
            return [any(rule.passes(group)) for group in groups]
        marks = self._settings.full_marks
        return [any((each.counted_reward or 0) >= marks for each in group.rollouts) for group in groups]

    def _with_model_scores(self, task: Task, group: Group, examples: Examples, control: Control) -> Group:
        if self._reward_model is None:
            return group
        control.poll()
        conversations = [
            examples.conversation(task.example, self._reward_model.as_text(rollout.messages))
            for rollout in group.rollouts
        ]
        scores = self._reward_model.score(conversations, task.example.tools, self._settings.train.micro_batch_tokens)
        pairs = zip(group.rollouts, scores, strict=True)
        return replace(group, rollouts=[replace(each, rewards={REWARD_MODEL: score}) for each, score in pairs])


def check_rows_suffice(settings: Settings, dataset: Dataset) -> None:
    """Refuses settings that need an answer or a response which a row lacks."""
    method, examples = settings.method, dataset.train.examples
    if method.why_rows_need_responses and examples.first_without_response is not None:
        raise InputError(
            f"{examples.describe_row(examples.first_without_response)}: found the columns "
            f"{', '.join(examples.column_names)}, but {method.name} needs a response to learn, as completion or a last "
            f"reply, {method.why_rows_need_responses}."
        )
    for judge in settings.judges:
        if dataset.has_images and not judge.url and judge.show_images is not False:
            raise InputError(f"rewards.{judge.name}: {READS_NO_IMAGES}.")
    comparing = [reward.name for reward in settings.rewards if reward.needs_answer]
    for examples in (dataset.train.examples, dataset.held_out.examples):
        if settings.rewards and examples.is_plain_text:
            raise InputError(
                f"rewards: {examples.label} is plain text, so there is no prompt to sample a reply to. Remove them."
            )
        if comparing and examples.first_without_answer is not None:
            raise InputError(
                f"{examples.describe_row(examples.first_without_answer)}: there is no answer for the "
                f"reward '{comparing[0]}' to compare with. The columns are {', '.join(examples.column_names)}. "
                'Fill it in, or name its column under [data.columns]: answer = "…".'
            )
    for reward in settings.rewards:
        if reward.runs_code:
            check_tests(reward, dataset.train)
            check_tests(reward, dataset.held_out)
