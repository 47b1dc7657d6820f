"""Rewards of an agent's steps: functions of an observation, the action taken there and the environment's reward."""

from typing import Any, NamedTuple

from engine.core.control import Control
from engine.core.records import Group
from engine.rewards.process import Scored
from engine.rewards.scorer import Scorer, blaming
from engine.settings import RewardSettings, Settings


class Transitions(NamedTuple):
    observation: list[list[float]]
    action: list[int]
    reward: list[float]
    next_observation: list[list[float]]


class TransitionScorer(Scorer):
    def score_transitions(
        self, transitions: Transitions, step: int, control: Control
    ) -> tuple[list[float], dict[str, list[float | None]]]:
        """Each one's weighted total, and each reward's scores."""
        scores = {}
        for reward in self._settings.rewards:
            with blaming(reward):
                scores[reward.name] = self._of_each(reward, transitions, step, control)
        return [self.total(dict(zip(scores, row, strict=True))) for row in zip(*scores.values(), strict=True)], scores

    def _score_by(self, reward: RewardSettings, groups: list[Group], control: Control) -> Scored:
        """A stored rollout scores the sum over its steps."""
        sums = []
        for group in groups:
            for rollout in group.rollouts:
                scores = self._of_each(reward, _stored(rollout.token_ids, rollout.details), group.step, control)
                known = [score for score in scores if score is not None]
                sums.append(sum(known) if known else None)
        return Scored.of(sums)

    def _of_each(self, reward: RewardSettings, given: Transitions, step: int, control: Control) -> list[float | None]:
        request = {"seed": self._seed(step, 0), "transitions": given._asdict()}
        return self._call(reward, request, control).scores


def scorer_for(settings: Settings, rows: int = 0) -> Scorer:
    return TransitionScorer(settings) if settings.method.reward_input == "transitions" else Scorer(settings, rows)


def _stored(actions: list[int], details: dict[str, Any]) -> Transitions:
    seen = details["observations"]
    last = dict(zip([*details["ends"], len(seen) - 1], details["last_observations"], strict=True))
    reached = [last[step] if step in last else seen[step + 1] for step in range(len(seen))]
    return Transitions(seen, actions, details["environment_rewards"], reached)
