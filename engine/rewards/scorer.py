"""Scores groups with a run's weighted rewards."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

from engine.core.control import Control
from engine.core.errors import RewardError
from engine.core.limits import LARGEST_SCORE
from engine.core.randomness import derive_seed
from engine.core.records import Finished, Group, Metrics, Rollout
from engine.environments.instances import (
    Episodes,
    divergence_of,
    instances_of,
    own_rewards,
    replay,
    rewards_repeat,
)
from engine.environments.pool import World
from engine.methods.base import REWARD_MODEL
from engine.rewards.built_in import built_in, soft_overlong_reward
from engine.rewards.judge.panel import Panel
from engine.rewards.process import RewardProcess
from engine.settings import RewardSettings, Settings
from engine.settings.environment import OWN_REWARD, is_own_reward
from engine.workers.worker import WorkerError, WorkerLost

_MOST_CHARACTERS_PER_TOKEN = 64
_FIRST_TRAINER_STATE: dict[str, Any] = {
    **{"logging_steps": 1, "num_input_tokens_seen": 0, "total_flos": 0.0, "log_history": [], "stateful_callbacks": {}},
    **{"is_local_process_zero": True, "is_world_process_zero": True, "is_hyper_param_search": False},
    **dict.fromkeys(("best_metric", "best_global_step", "best_model_checkpoint", "trial_name", "trial_params")),
}


class Outcome(NamedTuple):
    """Of one reward for one completion."""

    score: float | None
    printed: str
    logged: Metrics


# By a reward's name, and then by a completion's place in its step.
Known = dict[str, dict[int, Outcome]]


class Scorer:
    def __init__(self, settings: Settings, rows: int = 0) -> None:
        """`rows` is how many there are to train on, from which the epoch follows."""
        self._settings, self.rows = settings, rows
        self._processes: dict[str, RewardProcess] = {}
        self._world: World | None = None
        self.judges = Panel(settings)

    @property
    def world(self) -> World | None:
        """The environment, if there is one. Every reward file runs in its process, where the instances are."""
        settings, sampling = self._settings, self._settings.method.sampling
        if settings.environment and sampling:
            self._world = self._world or World(settings.environment, 0)
            room = max(sampling.max_length, settings.data.max_prompt_length)
            self._world.most_characters = _MOST_CHARACTERS_PER_TOKEN * room
        return self._world

    def configure(self, settings: Settings) -> None:
        if (settings.rewards, settings.environment) != (self._settings.rewards, self._settings.environment):
            self._end_processes()
        self._settings = settings
        self.judges.configure(settings)

    def load(self, control: Control) -> None:
        """Import the reward files now, so that a broken one shows before anything slow begins."""
        self.check_environment(control)
        for reward in self._settings.rewards:
            if reward.file and not is_own_reward(reward.function):
                with blaming(reward):
                    self._process(reward, reward.file, control).load(reward, control)

    def check_environment(self, control: Control) -> None:
        world, entry = self.world, self._settings.environment_reward
        if not world or world.offer(control).rewards == bool(entry):
            return
        name = world.settings.name
        if entry:
            raise world.fault(None, f"{name} has no {OWN_REWARD}. Give it one, or add a [[rewards]] entry")
        raise world.fault(None, f'{name} has a {OWN_REWARD}. To count it, add [[rewards]] with name = "{name}"')

    def score(self, groups: list[Group], control: Control, known: Known | None = None) -> list[Group]:
        """Copies of the groups, with each reward's score, the weighted total and the advantage."""
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        outcomes, of_step = {}, {}
        for reward in self._settings.rewards:
            if early := (known or {}).get(reward.name):
                outcomes[reward.name] = [early[place] for place in range(len(rollouts))]
                continue
            if reward.is_judge:
                with blaming(reward):
                    outcomes[reward.name] = [
                        Outcome(*each, {}) for each in self.judges.verdicts(reward, groups, control)
                    ]
                continue
            with blaming(reward):
                scores = self.scores_by(reward, groups, control)
            process = None if is_own_reward(reward.function) else self._processes.get(reward.file or "")
            outcomes[reward.name] = _outcomes(scores, process)
            if process and process.printed and len(process.printed_by_call) != len(rollouts):
                of_step[reward.name] = process.printed
        if self._settings.reward_model:
            # The trainer has put that score in already, so stored groups can be rescored with no model.
            outcomes[REWARD_MODEL] = _outcomes([rollout.rewards.get(REWARD_MODEL) for rollout in rollouts], None)
        copies = (
            self._scored(rollout, {name: each[place] for name, each in outcomes.items()})
            for place, rollout in enumerate(rollouts)
        )
        return self.with_advantages(
            [
                replace(group, rollouts=list(islice(copies, len(group.rollouts))), printed={} if number else of_step)
                for number, group in enumerate(groups)
            ]
        )

    def rescore(self, groups: list[Group], control: Control, known: Known | None = None) -> list[Group]:
        """As `score`, for stored groups.

        An episode whose replay differs from its stored turns is left unscored, and `episode["diverged"]` names the
        function that answered otherwise.
        """
        scored = self.score(groups, control, known)
        if not (world := self.world):
            return scored
        episodes = [(group, rollout) for group in scored for rollout in group.rollouts]
        functions = [divergence_of(world, *episode) for episode in episodes]
        if (own := self._settings.environment_reward) and own.name not in (known or {}):
            alike = [episode for episode, function in zip(episodes, functions, strict=True) if not function]
            world.is_erratic = world.is_erratic or not rewards_repeat(world, alike, own.name, control)
            if world.is_erratic:
                functions = [function or own.callee for function in functions]
        for (_, rollout), function in zip(episodes, functions, strict=True):
            if function:
                rollout.rewards, rollout.reward = dict.fromkeys(rollout.rewards), 0.0
                rollout.episode = rollout.episode | {"diverged": function}
        return self.with_advantages(scored)

    def with_advantages(self, groups: list[Group]) -> list[Group]:
        """Copies. Under some settings, each depends on all of a step's groups."""
        weights = dict(self._settings.reward_weights)
        by_group = self._settings.method.step_advantages([group.rollouts for group in groups], weights)
        return [
            replace(
                group,
                rollouts=[
                    replace(each, advantage=value) for each, value in zip(group.rollouts, advantages, strict=True)
                ],
            )
            for group, advantages in zip(groups, by_group, strict=True)
        ]

    def rewards_of_one_completion(self, control: Control) -> list[RewardSettings]:
        """Those in files that are called for each completion by itself."""
        rewards = []
        for reward in [] if self.world else self._settings.rewards:
            with blaming(reward):
                if reward.file and self._process(reward, reward.file, control).takes_one(reward, control):
                    rewards.append(reward)
        return rewards

    def score_some(
        self, reward: RewardSettings, step: int, finished: list[Finished], control: Control
    ) -> list[Outcome]:
        """As `score` would score the completions at those places."""
        with blaming(reward):
            scores = self._call(reward, self._request(step, 0, finished), control)
            return _outcomes(scores, self._processes[reward.file or ""])

    def success(self, rollout: Rollout) -> float | None:
        """The score of the bandit's reward, scaled to 0..1."""
        return self._settings.bandit_success.of(rollout)

    def mean_success(self, group: Group) -> float | None:
        return self._settings.bandit_success.mean(group)

    def close(self) -> None:
        self._end_processes()
        self.judges.close()

    def _end_processes(self) -> None:
        for process in self._processes.values():
            process.close()
        self._processes.clear()
        if self._world:
            self._world.close()
        self._world = None

    def _scored(self, rollout: Rollout, outcomes: dict[str, Outcome]) -> Rollout:
        scores = {name: each.score for name, each in outcomes.items()}
        printed = rollout.episode.get("printed", {}) | {
            name: each.printed for name, each in outcomes.items() if each.printed
        }
        logged = {name: value for each in outcomes.values() for name, value in each.logged.items()}
        return replace(rollout, rewards=scores, reward=self.total(scores), printed=printed, logged=logged)

    def total(self, scores: dict[str, float | None]) -> float:
        for name, weight in self._settings.reward_weights:
            if not abs(value := scores[name] or 0.0) * max(1, abs(weight)) <= LARGEST_SCORE:
                raise RewardError(
                    f"Reward '{name}' failed: its score {value:g}, with weight {weight:g}, is past the limit of "
                    f"{LARGEST_SCORE:g}. Scale it down."
                )
        return sum((weight * score for name, weight in self._settings.reward_weights if (score := scores[name])), 0.0)

    def _request(self, step: int, first_group: int, finished: list[Finished]) -> dict[str, Any]:
        data = self._settings.data
        return {
            "seed": self._seed(step, first_group),
            "sources": [data.source if isinstance(data.source, str) else each.group.bucket for each in finished],
            "trainer_state": self._trainer_state(max(step - 1, 0)),
            "system": data.system,
            "places": [each.place for each in finished],
            "completions": [each.completion for each in finished],
            "prompts": [each.group.prompt for each in finished],
            "answers": [each.group.answer for each in finished],
            "columns": [each.group.columns for each in finished],
        }

    def _trainer_state(self, done: int) -> dict[str, Any]:
        """The fields of transformers' `TrainerState`. What a rescored step could not know keeps its first value."""
        train, sampling = self._settings.train, self._settings.method.sampling
        epochs_per_step = train.batch_size / self.rows if self.rows else 0.0
        return _FIRST_TRAINER_STATE | {
            "global_step": done,
            "max_steps": train.steps,
            "epoch": done * epochs_per_step,
            "num_train_epochs": math.ceil(train.epochs or round(train.steps * epochs_per_step, 9)),
            "eval_steps": train.eval_every,
            "save_steps": train.checkpoint_every,
            "train_batch_size": train.batch_size * (sampling.copies if sampling else 1),
        }

    def _seed(self, step: int, group: int) -> int:
        return derive_seed(self._settings.seed, "reward", step, group)

    def _process(self, reward: RewardSettings, file: str, control: Control) -> RewardProcess:
        if self.world:
            self._processes[file] = self.world.process(control)
        elif file not in self._processes or not self._processes[file].alive:
            self._processes[file] = RewardProcess(self._settings.method.reward_input)
            self._processes[file].load(reward, control)
        return self._processes[file]

    def scores_by(self, reward: RewardSettings, groups: list[Group], control: Control) -> list[float | None]:
        pairs = [(group, rollout) for group in groups for rollout in group.rollouts]
        if reward.is_judge:
            return [verdict.score for verdict in self.judges.verdicts(reward, groups, control)]
        if not reward.file and reward.callee == "soft_overlong":
            sampling = self._settings.method.sampling
            limit = reward.max_completion_len or (sampling.max_length if sampling else 1)
            return [soft_overlong_reward(len(each.token_ids), limit, reward.soft_punish_cache) for _, each in pairs]
        if not reward.file:
            function = built_in(reward)
            return [function(rollout.completion, group.answer) for group, rollout in pairs]
        if self.world and is_own_reward(reward.function):
            return own_rewards(self.world, pairs, control)
        finished = [Finished(place, rollout.completion, group) for place, (group, rollout) in enumerate(pairs)]
        request = self._request(groups[0].step, groups[0].group, finished)
        request["token_ids"] = [rollout.token_ids for _, rollout in pairs]
        if self.world or any(rollout.turns for _, rollout in pairs):
            request["turns"] = [rollout.messages for _, rollout in pairs]
        if self.world and self.world.settings.name:
            return self._call_with_instances(reward, request, self.world, pairs, control)
        return self._call(reward, request, control)

    def _call_with_instances(
        self, reward: RewardSettings, request: dict[str, Any], world: World, episodes: Episodes, control: Control
    ) -> list[float | None]:
        """Stored episodes are replayed only once a reward has reached for an instance."""
        instances = instances_of(world, episodes, control)
        request["instances"] = [instance.number for instance in instances]
        for _ in range(reward.retries + 2):
            scores = self._call(reward, request, control)
            if not world.process(control).answer.get("needs_instances"):
                return scores
            replay(world, instances, control)
        raise RewardError("its process was lost each time that the episodes were replayed for it")

    def _call(self, reward: RewardSettings, request: dict[str, Any], control: Control) -> list[float | None]:
        """The child makes a call again if it raises. One that hangs or crashes needs a new process."""
        for _ in range(reward.retries):
            with suppress(WorkerLost):
                return self._process(reward, reward.file or "", control).score(reward, request, control)
        return self._process(reward, reward.file or "", control).score(reward, request, control)


def _outcomes(scores: list[float | None], process: RewardProcess | None) -> list[Outcome]:
    printed = process.printed_by_call if process and len(process.printed_by_call) == len(scores) else repeat("")
    logged = process.logged if process and process.logged else repeat({})
    return list(map(Outcome, scores, printed, logged))


@contextmanager
def blaming(reward: RewardSettings) -> Iterator[None]:
    try:
        yield
    except (RewardError, WorkerError, ValueError, TypeError, TimeoutError) as error:
        where = f" in {Path(reward.file).name}" if reward.file else ""
        raise RewardError(f"Reward '{reward.name}'{where} failed: {str(error).rstrip('.')}.") from error
