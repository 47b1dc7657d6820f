"""Scores groups with a run's weighted rewards."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from engine.core.control import Control
from engine.core.errors import RewardError
from engine.core.limits import LARGEST_SCORE
from engine.core.randomness import derive_seed
from engine.core.records import Finished, Group, Rollout
from engine.environments.pool import EnvironmentPool, divergence_of, instances_of, own_rewards, rewards_repeat
from engine.methods.base import REWARD_MODEL
from engine.rewards.built_in import built_in_score, soft_overlong_reward
from engine.rewards.judge.judges import Judges
from engine.rewards.process import PROGRAM, Outcome, Scored, call_reward
from engine.rewards.task import score_answers
from engine.rewards.unit_tests.scoring import run_unit_tests
from engine.sandbox.hosts import Hosts
from engine.settings import RewardSettings, Settings
from engine.settings.environment import OWN_REWARD, is_own_reward
from engine.workers.user_files import LEAST_SECONDS_TO_LOAD
from engine.workers.worker import Worker, WorkerError, WorkerLost

_MOST_CHARACTERS_PER_TOKEN = 64
_FIRST_TRAINER_STATE: dict[str, Any] = {
    **{"logging_steps": 1, "num_input_tokens_seen": 0, "total_flos": 0.0, "log_history": [], "stateful_callbacks": {}},
    **{"is_local_process_zero": True, "is_world_process_zero": True, "is_hyper_param_search": False},
    **dict.fromkeys(("best_metric", "best_global_step", "best_model_checkpoint", "trial_name", "trial_params")),
}


# By a reward's name, and then by a completion's place in its step.
Known = dict[str, dict[int, Outcome]]


class Scorer:
    def __init__(self, settings: Settings, rows: int = 0) -> None:
        """`rows` is how many there are to train on, from which the epoch follows."""
        self._settings, self.rows = settings, rows
        # By file, and by a reward's name.
        self._workers, self._takes_one = dict[str | None, Worker](), dict[str, bool]()
        self._pool: EnvironmentPool | None = None
        self.judges, self._sandboxes, self._checker = Judges(settings), Hosts(), Worker()

    @property
    def pool(self) -> EnvironmentPool | None:
        """The environment, if there is one. Every reward file runs in its process, where the instances are."""
        settings, sampling = self._settings, self._settings.method.sampling
        if settings.environment and sampling:
            self._pool = self._pool or EnvironmentPool(settings.environment, PROGRAM)
            room = max(sampling.max_length, settings.data.max_prompt_length)
            self._pool.most_characters = _MOST_CHARACTERS_PER_TOKEN * room
        return self._pool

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
                    self._load(reward, control)
            elif reward.runs_code:
                with blaming(reward):
                    self._sandboxes.check(control)

    def check_environment(self, control: Control) -> None:
        pool, entry = self.pool, self._settings.environment_reward
        if not pool or pool.interface(control).rewards == bool(entry):
            return
        name = pool.settings.name
        if entry:
            raise pool.fault(None, f"{name} has no {OWN_REWARD}. Give it one, or add a [[rewards]] entry")
        raise pool.fault(None, f'{name} has a {OWN_REWARD}. To count it, add [[rewards]] with name = "{name}"')

    def score(self, groups: list[Group], control: Control, known: Known | None = None) -> list[Group]:
        """Copies of the groups, with each reward's score, the weighted total and the advantage."""
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        outcomes, of_step = {}, {}
        for reward in self._settings.rewards:
            if early := (known or {}).get(reward.name):
                outcomes[reward.name] = [early[place] for place in range(len(rollouts))]
                continue
            with blaming(reward):
                scored = self._score_by(reward, groups, control)
            outcomes[reward.name] = scored.outcomes
            if scored.printed:
                of_step[reward.name] = scored.printed
        if self._settings.reward_model:
            # The trainer has put that score in already, so stored groups can be rescored with no model.
            outcomes[REWARD_MODEL] = Scored.of(rollout.rewards.get(REWARD_MODEL) for rollout in rollouts).outcomes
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
        if not (pool := self.pool):
            return scored
        episodes = [(group, rollout) for group in scored for rollout in group.rollouts]
        functions = [divergence_of(pool, *episode) for episode in episodes]
        if (own := self._settings.environment_reward) and own.name not in (known or {}):
            alike = [episode for episode, function in zip(episodes, functions, strict=True) if not function]
            pool.is_erratic = pool.is_erratic or not rewards_repeat(pool, alike, own.name, control)
            if pool.is_erratic:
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
        copies = []
        for group, advantages in zip(groups, by_group, strict=True):
            rollouts = [replace(each, advantage=value) for each, value in zip(group.rollouts, advantages, strict=True)]
            copies.append(replace(group, rollouts=rollouts))
        return copies

    def rewards_of_one_completion(self, control: Control) -> list[RewardSettings]:
        """Those in files that are called for each completion by itself."""
        rewards = [] if self.pool else [reward for reward in self._settings.rewards if reward.file]
        for reward in rewards:
            if reward.name not in self._takes_one:
                with blaming(reward):
                    self._load(reward, control)
        return [reward for reward in rewards if self._takes_one[reward.name]]

    def score_some(
        self, reward: RewardSettings, step: int, finished: list[Finished], control: Control
    ) -> list[Outcome]:
        """As `score` would score the completions at those places."""
        with blaming(reward):
            return self._call(reward, self._request(step, 0, finished), control).outcomes

    def scores_by(self, reward: RewardSettings, groups: list[Group], control: Control) -> list[float | None]:
        return self._score_by(reward, groups, control).scores

    def mean_success(self, group: Group) -> float | None:
        return self._settings.bandit_success.mean(group)

    def close(self) -> None:
        self._end_processes()
        self.judges.close()
        self._sandboxes.close()
        self._checker.close()

    def _end_processes(self) -> None:
        for worker in self._workers.values():
            worker.close()
        self._workers, self._takes_one = {}, {}
        if self._pool:
            self._pool.close()
        self._pool = None

    def _scored(self, rollout: Rollout, outcomes: dict[str, Outcome]) -> Rollout:
        scores = {name: each.score for name, each in outcomes.items()}
        own = {name: each.printed for name, each in outcomes.items() if each.printed}
        printed = rollout.episode.get("printed", {}) | own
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
            "sources": [data.source if isinstance(data.source, str) else _source_of(each.group) for each in finished],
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

    def _score_by(self, reward: RewardSettings, groups: list[Group], control: Control) -> Scored:
        pairs = [(group, rollout) for group in groups for rollout in group.rollouts]
        if reward.is_judge:
            return Scored([Outcome(*verdict, {}) for verdict in self.judges.verdicts(reward, groups, control)])
        if reward.runs_code:
            return Scored(run_unit_tests(self._sandboxes, reward, groups, control))
        if reward.is_task:
            return Scored.of(score_answers(self._checker, reward, pairs, control))
        if not reward.file and reward.callee == "soft_overlong":
            sampling = self._settings.method.sampling
            limit = reward.max_completion_len or (sampling.max_length if sampling else 1)
            ramp = reward.soft_punish_cache
            return Scored.of(soft_overlong_reward(len(each.token_ids), limit, ramp) for _, each in pairs)
        if not reward.file:
            return Scored.of(built_in_score(reward, rollout.completion, group) for group, rollout in pairs)
        if self.pool and is_own_reward(reward.function):
            return Scored.of(own_rewards(self.pool, pairs, control))
        return self._score_by_file(reward, groups, control)

    def _score_by_file(self, reward: RewardSettings, groups: list[Group], control: Control) -> Scored:
        """Stored episodes are replayed only once a reward has reached for an instance."""
        pool, pairs = self.pool, [(group, rollout) for group in groups for rollout in group.rollouts]
        finished = [Finished(place, rollout.completion, group) for place, (group, rollout) in enumerate(pairs)]
        request = self._request(groups[0].step, groups[0].group, finished)
        request["token_ids"] = [rollout.token_ids for _, rollout in pairs]
        if pool or any(rollout.turns for _, rollout in pairs):
            request["turns"] = [rollout.messages for _, rollout in pairs]
        if not (pool and pool.settings.name):
            return self._call(reward, request, control)
        instances = instances_of(pool, pairs, control)
        request["instances"] = [instance.number for instance in instances]
        for _ in range(reward.retries + 2):
            if not (scored := self._call(reward, request, control)).needs_instances:
                return scored
            with pool.calling(control):
                pool.call_each(dict.fromkeys(instances), control)
        raise RewardError("its process was lost each time that the episodes were replayed for it")

    def _call(self, reward: RewardSettings, request: dict[str, Any], control: Control) -> Scored:
        """The child makes a call again if it raises. One that hangs or crashes needs a new process."""
        request = request | {"takes": self._settings.method.reward_input}

        def attempt() -> Scored:
            if not (worker := self._worker(reward, control)).alive:
                self._load(reward, control)
            return call_reward(worker, reward, request, reward.timeout, control)

        for _ in range(reward.retries):
            with suppress(WorkerLost):
                return attempt()
        return attempt()

    def _load(self, reward: RewardSettings, control: Control) -> None:
        worker, seconds = self._worker(reward, control), max(reward.timeout, LEAST_SECONDS_TO_LOAD)
        request = {"seed": 0, "takes": self._settings.method.reward_input}
        self._takes_one[reward.name] = call_reward(worker, reward, request, seconds, control).takes_one

    def _worker(self, reward: RewardSettings, control: Control) -> Worker:
        return self.pool.process(control) if self.pool else self._workers.setdefault(reward.file, Worker(PROGRAM))


def _source_of(group: Group) -> str:
    """Its name among several. A task's bucket has the level after that."""
    return (group.bucket or "").removesuffix(f"/level-{group.columns.get('level')}")


@contextmanager
def blaming(reward: RewardSettings) -> Iterator[None]:
    try:
        yield
    except (RewardError, WorkerError, ValueError, TypeError, TimeoutError) as error:
        where = f" in {Path(reward.file).name}" if reward.file else ""
        raise RewardError(f"Reward '{reward.name}'{where} failed: {str(error).rstrip('.')}.") from error
