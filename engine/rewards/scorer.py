"""Scores groups with a run's weighted rewards."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from engine.core.control import Control
from engine.core.errors import RewardError
from engine.core.randomness import derive_seed
from engine.core.records import Group, Rollout
from engine.methods.base import REWARD_MODEL
from engine.rewards.built_in import built_in
from engine.rewards.process import RewardProcess
from engine.settings import CurriculumSettings, RewardSettings, Settings

# By a reward's name, and then by a completion's place in its step: the score, and what was printed meanwhile.
Known = dict[str, dict[int, tuple[float | None, str]]]


class Scorer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._processes: dict[str, RewardProcess] = {}

    def configure(self, settings: Settings) -> None:
        if settings.rewards != self._settings.rewards:
            self.close()
        self._settings = settings

    def load(self, control: Control) -> None:
        """Import the reward files now, so that a broken one shows before anything slow begins."""
        for reward in self._settings.rewards:
            if reward.file:
                with blaming(reward):
                    self._process(reward, reward.file, control).load(reward, control)

    def score(self, groups: list[Group], control: Control, known: Known | None = None) -> list[Group]:
        """Copies of the groups, with each reward's score, the weighted total and the advantage."""
        names, method = self._settings.reward_names, self._settings.method
        by_reward, of_step = [], {}
        of_rollouts: list[dict[str, str]] = [{} for group in groups for _ in group.rollouts]
        for reward in self._settings.rewards:
            if early := (known or {}).get(reward.name):
                by_reward.append([early[place][0] for place in range(len(of_rollouts))])
                texts = [early[place][1] for place in range(len(of_rollouts))]
            else:
                with blaming(reward):
                    by_reward.append(self._scores(reward, groups, control))
                process = self._processes.get(reward.file or "")
                texts = process.printed_by_call if process else []
                if process and process.printed and len(texts) != len(of_rollouts):
                    of_step[reward.name], texts = process.printed, []
            for printed, text in zip(of_rollouts, texts, strict=False):
                printed |= {reward.name: text} if text else {}
        if self._settings.reward_model:
            # The trainer has put that score in already, so stored groups can be rescored with no model.
            by_reward.append([rollout.rewards.get(REWARD_MODEL) for group in groups for rollout in group.rollouts])
        by_rollout, prints = zip(*by_reward, strict=True), iter(of_rollouts)
        scored: list[Group] = []
        for group in groups:
            scores = [dict(zip(names, next(by_rollout), strict=True)) for _ in group.rollouts]
            totals = [self._total(each) for each in scores]
            advantages = method.advantages(totals)
            rollouts = [
                replace(rollout, rewards=each, reward=total, advantage=advantage, printed=next(prints))
                for rollout, each, total, advantage in zip(group.rollouts, scores, totals, advantages, strict=True)
            ]
            scored.append(replace(group, rollouts=rollouts, printed={} if scored else of_step))
        return scored

    def rewards_of_one_completion(self, control: Control) -> list[RewardSettings]:
        """Those in files that are called for each completion by itself."""
        found = []
        for reward in self._settings.rewards:
            with blaming(reward):
                if reward.file and self._process(reward, reward.file, control).takes_one(reward, control):
                    found.append(reward)
        return found

    def score_some(
        self,
        reward: RewardSettings,
        step: int,
        places: list[int],
        completions: list[str],
        answers: list[Any],
        control: Control,
    ) -> list[tuple[float | None, str]]:
        """As `score` would score the completions at those places, with what was printed for each."""
        request = {"seed": self._seed(step, 0), "places": places, "completions": completions, "answers": answers}
        with blaming(reward):
            process = self._process(reward, reward.file or "", control)
            return list(zip(process.score(reward, request, control), process.printed_by_call, strict=True))

    def success(self, rollout: Rollout) -> float | None:
        """The success reward's score, scaled to 0..1."""
        curriculum = self._settings.curriculum or CurriculumSettings()
        score = rollout.rewards[curriculum.success or self._settings.reward_names[0]]
        low, high = curriculum.success_range
        return None if score is None else min(1.0, max(0.0, (score - low) / (high - low)))

    def mean_success(self, group: Group) -> float | None:
        known = [success for success in map(self.success, group.rollouts) if success is not None]
        return fmean(known) if known else None

    def close(self) -> None:
        for process in self._processes.values():
            process.close()
        self._processes.clear()

    def _total(self, scores: dict[str, float | None]) -> float:
        total = sum((weight * score for name, weight in self._settings.reward_weights if (score := scores[name])), 0.0)
        if not math.isfinite(total):
            raise RewardError(f"The weighted sum of the scores {scores} is not finite. Scale them down.")
        return total

    def _seed(self, step: int, group: int) -> int:
        return derive_seed(self._settings.seed, "reward", step, group)

    def _process(self, reward: RewardSettings, file: str, control: Control) -> RewardProcess:
        if file not in self._processes or not self._processes[file].alive:
            self._processes[file] = RewardProcess(Path(file), self._settings.method.reward_input)
            self._processes[file].load(reward, control)
        return self._processes[file]

    def _scores(self, reward: RewardSettings, groups: list[Group], control: Control) -> list[float | None]:
        pairs = [(group, rollout) for group in groups for rollout in group.rollouts]
        if not reward.file:
            function = built_in(reward)
            return [function(rollout.completion, group.answer) for group, rollout in pairs]
        request = {
            "seed": self._seed(groups[0].step, groups[0].group),
            "step": groups[0].step,
            "steps": self._settings.train.steps,
            "prompts": [group.prompt for group, _ in pairs],
            "answers": [group.answer for group, _ in pairs],
            "columns": [group.columns for group, _ in pairs],
            "completions": [rollout.completion for _, rollout in pairs],
            "token_ids": [rollout.token_ids for _, rollout in pairs],
        }
        return self._process(reward, reward.file, control).score(reward, request, control)


@contextmanager
def blaming(reward: RewardSettings) -> Iterator[None]:
    try:
        yield
    except (RewardError, ValueError, TypeError, TimeoutError) as error:
        where = f" in {Path(reward.file).name}" if reward.file else ""
        raise RewardError(f"Reward '{reward.name}'{where} failed: {str(error).rstrip('.')}.") from error
