"""The trainer of `disco`. A step plays every environment for a while, and makes one update."""

import json
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from engine.core.control import Control
from engine.core.errors import InputError, TillerError, rewards_as_input
from engine.core.events import Notice, Progress
from engine.core.randomness import stream
from engine.core.records import Metrics, StepResult, finite
from engine.core.state import State, under
from engine.experiments.disco.agent import new_agent, policy_logits
from engine.experiments.disco.experience import Episode, Experience, Player, as_group, collect, play, policy_figures
from engine.experiments.disco.learner import Learner, update
from engine.experiments.disco.rule import Rule
from engine.experiments.disco.values import Batch
from engine.experiments.disco.weights import load_rule_weights
from engine.host.device import prepare_device
from engine.methods.disco import Disco
from engine.rewards.transitions import Transitions, TransitionScorer
from engine.settings import Settings
from engine.training.schedule import learning_rate

_RECENT_EPISODES = 10


class DiscoTrainer:
    def __init__(self, settings: Settings, control: Control) -> None:
        self._settings, self._control, method = settings, control, _method(settings)
        prepare_device()
        with ExitStack() as resources:
            self._scorer = resources.enter_context(closing(TransitionScorer(settings)))
            self._players = [
                resources.enter_context(closing(Player(method, (settings.seed, "episode", index))))
                for index in range(method.num_environments)
            ]
            with rewards_as_input():
                self._scorer.load(control)
            self._rule = Rule(load_rule_weights(method.weights, settings.seed, control))
            self._resources = resources.pop_all()
        inputs, actions = self._players[0].inputs, self._players[0].action_count
        agent = new_agent(inputs, actions, method.torso, method.lstm_size, method.head_size, settings.seed)
        self._learner = Learner.starting_from(agent, self._rule)
        self._first_states = [player.state() for player in self._players]
        self._replay: Experience | None = None
        self._steps_done = self._episodes = self._environment_steps = 0
        self._recent: list[Episode] = []
        self._last_returns: list[float | None] = [None] * len(self._players)

    def step(self, control: Control) -> StepResult:
        step, seed, method = self._steps_done + 1, self._settings.seed, _method(self._settings)
        control.emit(Progress("sampling"))
        fresh, ended = collect(self._learner.agent, self._players, method.rollout_length, (seed, "act", step), control)
        self._count(fresh, ended)
        if self._replay and len(self._replay.action) != method.rollout_length:
            self._replay = None
        experience = fresh.joined(self._replayed(step))
        control.emit(Progress("scoring"))
        reward_SB, scores = self._shaped(experience, step, control)
        control.emit(Progress("gradient"))
        rate = learning_rate(self._settings.train, step)
        made = update(self._learner, self._rule, self._batch(experience, reward_SB), rate)
        if made.gradient_norm is None:
            control.emit(Notice(f"Step {step}: the gradient was not finite, so the update was skipped."))
        self._learner, self._steps_done = made.learner, step
        kept = self._replay.joined(fresh) if self._replay else fresh
        self._replay = kept.select(slice(-method.replay_size, None)) if method.replay_batch else None

        group = as_group(step, method.environment, fresh, reward_SB, scores, self._players, self._last_returns)
        metrics = {
            "loss": finite(made.loss),
            "grad_norm": made.gradient_norm,
            "episode_return": fmean(each.total for each in self._recent) if self._recent else None,
            "episode_length": fmean(each.length for each in self._recent) if self._recent else None,
            "episodes": self._episodes,
            "environment_steps": self._environment_steps,
            "step_reward": float(reward_SB[:, : fresh.trajectories].mean()),
            **{f"{name}_loss": finite(term) for name, term in made.terms.items()},
            "value": finite(made.mean_value),
            **policy_figures(fresh),
            "learning_rate": rate,
        }
        return StepResult(metrics, [group])

    def evaluate(self, control: Control) -> Metrics:
        method, seed, chosen = _method(self._settings), self._settings.seed, self._settings.train.eval_temperature
        control.emit(Progress("evaluating"))
        with ExitStack() as stack:
            keys = ((seed, "evaluation", index) for index in range(method.eval_episodes))
            players = [stack.enter_context(closing(Player(method, key))) for key in keys]
            episodes = play(self._learner.agent, players, 1.0 if chosen is None else chosen, (seed, "play"), control)
        returns, length = [each.total for each in episodes], fmean(each.length for each in episodes)
        return {
            "episode_return": fmean(returns),
            "episode_length": length,
            "episodes": len(returns),
            "returns": returns,
        }

    def state(self) -> State:
        replay = self._replay._asdict() if self._replay else {}
        values = {
            "step": self._steps_done,
            "updates": self._learner.updates,
            "players": [player.state() for player in self._players],
            "episodes": self._episodes,
            "environment_steps": self._environment_steps,
            "recent": self._recent,
            "last_returns": list(self._last_returns),
        }
        return State(self._learner.arrays() | {f"replay/{name}": mx.array(replay[name]) for name in replay}, values)

    def restore(self, state: State) -> None:
        values, replay = state.values, under("replay", state.arrays)
        learner = Learner.from_arrays(state.arrays, values["updates"])
        if any(learner.agent[name].shape != weight.shape for name, weight in self._learner.agent.items()):
            raise InputError("The checkpoint's agent does not fit the environment as it is now. Start a new run.")
        self._learner = learner
        self._replay = Experience(**{name: np.array(part) for name, part in replay.items()}) if replay else None
        self._steps_done, self._episodes = values["step"], values["episodes"]
        self._environment_steps, count = values["environment_steps"], len(self._players)
        self._last_returns = [*values["last_returns"], *[None] * count][:count]
        self._recent = [Episode(*episode) for episode in values["recent"]]
        # A fork may have more environments, which begin their first episodes.
        stored = [*values["players"], *self._first_states[len(values["players"]) :]]
        repeated = [player.restore(each) for player, each in zip(self._players, stored, strict=False)]
        if not all(repeated):
            name = _method(self._settings).environment
            self._control.emit(Notice(f"{name} does not repeat an episode from its seed, so resuming is not exact."))

    def configure(self, settings: Settings) -> None:
        if _method(settings).weights != _method(self._settings).weights:
            self._rule = Rule(load_rule_weights(_method(settings).weights, settings.seed, self._control))
        self._scorer.configure(settings)
        self._settings = settings

    def export(self, folder: Path) -> Metrics:
        return self.export_state(self._settings, self.state(), folder, self._control)

    @staticmethod
    def export_state(settings: Settings, state: State, folder: Path, control: Control) -> Metrics:
        method, agent = _method(settings), under("agent", state.arrays)
        file = folder / method.export_file
        described = json.dumps({"environment": method.environment, "options": method.environment_options or {}})
        arrays: dict[str, Any] = {name: np.array(weight) for name, weight in agent.items()}
        np.savez(file, about=np.array(described), **arrays)
        with np.load(file, allow_pickle=False) as stored:
            loaded = {name: mx.array(stored[name]) for name in agent}
        seen = mx.array([player["observation"] for player in state.values["players"]])
        if difference := float(mx.abs(policy_logits(loaded, seen) - policy_logits(agent, seen)).max()):
            raise TillerError(f"Loaded back, the export's logits differ from the agent's by {difference:.3g}.")
        return {"environment": method.environment, "reload_difference": difference}

    def close(self) -> None:
        self._resources.close()

    def _count(self, fresh: Experience, ended: list[Episode]) -> None:
        self._recent = [*self._recent, *ended][-_RECENT_EPISODES:]
        self._episodes += len(ended)
        self._environment_steps += fresh.action.size
        for episode in ended:
            self._last_returns[episode.player] = episode.total

    def _replayed(self, step: int) -> Experience | None:
        wanted = _method(self._settings).replay_batch
        if not (wanted and self._replay):
            return None
        stored = self._replay.trajectories
        return self._replay.select(stream(self._settings.seed, "replay", step).permutation(stored)[:wanted])

    def _shaped(
        self, experience: Experience, step: int, control: Control
    ) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
        """Replayed steps are shaped afresh, so an edit governs everything that is learned after it."""
        shape = experience.reward.shape
        if not self._settings.rewards:
            return experience.reward, {}
        parts = experience.observation, experience.action, experience.reward, experience.next_observation
        transitions = Transitions(*(part.reshape(-1, *part.shape[2:]).tolist() for part in parts))
        totals, scores = self._scorer.score_transitions(transitions, step, control)
        return np.reshape(totals, shape), {name: np.array(each, float).reshape(shape) for name, each in scores.items()}

    def _batch(self, experience: Experience, reward_SB: NDArray[Any]) -> Batch:
        """The rule takes a reward and an end as arriving with the next observation."""
        unfinished_SB = mx.zeros(experience.reward.shape)
        steps, trajectories = np.nonzero(experience.truncated[:-1])
        if _method(self._settings).bootstrap_time_limit and steps.size:
            stood = mx.array(experience.next_observation[steps, trajectories])
            unfinished_SB[mx.array(steps + 1), mx.array(trajectories)] = self._learner.state_values(stood)
        return Batch(
            observation_SBF=mx.array(experience.observation),
            action_SB=mx.array(experience.action),
            behaviour_SBA=mx.array(experience.behaviour),
            reward_SB=mx.array(np.pad(reward_SB[:-1], [(1, 0), (0, 0)]), mx.float32),  # The first step's is never read.
            done_SB=mx.array(experience.follows_an_end),
            unfinished_SB=unfinished_SB,
        )


def _method(settings: Settings) -> Disco:
    return cast(Disco, settings.method)
