"""Plays the agent in Gymnasium environments, and keeps what happened: for the update, and as a group of rollouts.

Each episode has a seed of its own. Its seed and its actions are therefore all its state, and nothing is pickled.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import mlx.core as mx
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from engine.core.control import Control
from engine.core.errors import InputError, TillerError
from engine.core.randomness import Key, derive_seed, stream
from engine.core.records import Group, Metrics, Rollout, action_names
from engine.experiments.disco.agent import policy_layers
from engine.experiments.disco.layers import Dense, Weights, mlp
from engine.host.arrays import in_quicker_library
from engine.methods.disco import USUAL_EPISODE_LIMIT, Disco

Floats = NDArray[np.float32]
MOST_INPUTS = 4096
MOST_ACTIONS = 64
_DIGITS_KEPT = 4
# Of multiplications for one step of all environments. Beyond it, the work outweighs a round trip to the device.
MOST_HOST_WORK = 1 << 25


class Outcome(NamedTuple):
    """`observation` is where the action led, even if that ended the episode."""

    observation: Floats
    reward: float
    terminated: bool
    truncated: bool


class Player:
    """One environment. When an episode ends, the next begins."""

    def __init__(self, method: Disco, key: Key) -> None:
        self._environment, self._key, self._name = _make(method), key, method.environment
        actions, space = self._environment.action_space, self._environment.observation_space
        if not isinstance(actions, spaces.Discrete) or actions.n > MOST_ACTIONS:
            raise InputError(
                f"method.environment: the actions of {self._name} are {actions}, and disco needs up to {MOST_ACTIONS} "
                "discrete ones, as CartPole-v1 and Acrobot-v1 have."
            )
        if isinstance(space, spaces.Dict):  # Text, such as MiniGrid's mission, is left out.
            space = spaces.Dict({name: part for name, part in space.items() if _is_numeric(part)})
        if not (_is_numeric(space) and 0 < spaces.flatdim(space) <= MOST_INPUTS):
            raise InputError(
                f"method.environment: the observations of {self._name} are {space}, and disco needs a vector or a "
                f"small grid, of up to {MOST_INPUTS} numbers."
            )
        self._space, self._first_action = space, int(actions.start)
        self.inputs, self.action_count = spaces.flatdim(space), int(actions.n)
        self._begin(0)

    @property
    def follows_an_end(self) -> bool:
        return self._episode > 0 and not self.actions

    def act(self, action: int) -> Outcome:
        observation, reward, terminated, truncated, _ = self._environment.step(self._first_action + action)
        outcome = Outcome(self._flat(observation), float(reward), bool(terminated), bool(truncated and not terminated))
        if not np.isfinite(outcome.reward):
            raise TillerError(f"{self._name} gave a reward of {reward}.")
        self.observation = outcome.observation
        self.actions.append(action)
        self.episode_return += outcome.reward
        if terminated or truncated:
            self.last_episode = self.episode_return, len(self.actions)
            self._begin(self._episode + 1)
        return outcome

    def state(self) -> dict[str, Any]:
        episode = {"episode": self._episode, "seed": self._seed, "actions": list(self.actions)}
        return episode | {"observation": self.observation.tolist()}

    def restore(self, state: dict[str, Any]) -> bool:
        """False if the episode went differently this time. Play then goes on from where it led."""
        self._begin(state["episode"], state["seed"])
        for action in state["actions"]:
            self.act(action)
        return bool(self.observation.tolist() == state["observation"])

    def close(self) -> None:
        self._environment.close()

    def _begin(self, episode: int, seed: int | None = None) -> None:
        self._seed = derive_seed(*self._key, episode) % 2**31 if seed is None else seed
        observation, _ = self._environment.reset(seed=self._seed)
        self._episode, self.observation, self.episode_return = episode, self._flat(observation), 0.0
        self.actions: list[int] = []

    def _flat(self, observation: Any) -> Floats:
        # A copy, since an environment may go on writing to the array that it gave.
        flat = np.array(spaces.flatten(self._space, observation), np.float32)
        if not np.isfinite(flat).all():
            raise TillerError(f"{self._name} gave an observation that is not finite.")
        return flat


def _is_numeric(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(_is_numeric, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiBinary | spaces.MultiDiscrete)


def _make(method: Disco) -> gymnasium.Env[Any, Any]:
    options = method.environment_options or {}
    warnings.filterwarnings("ignore", module="gymnasium")  # They would be written over the screen.
    try:
        environment = gymnasium.make(method.environment, method.max_episode_steps, disable_env_checker=True, **options)
    except Exception as error:  # It runs the environment's own code.
        key = "environment_options" if options and isinstance(error, TypeError) else "environment"
        raise InputError(f"method.{key}: {method.environment} could not be made: {error}") from error
    has_limit = environment.spec is not None and environment.spec.max_episode_steps
    return environment if has_limit else gymnasium.wrappers.TimeLimit(environment, USUAL_EPISODE_LIMIT)


class Experience(NamedTuple):
    """Time comes first, then trajectories. Each step holds an action and what came of it, with the unshaped reward."""

    follows_an_end: NDArray[Any]
    observation: NDArray[Any]
    behaviour: NDArray[Any]
    action: NDArray[Any]
    next_observation: NDArray[Any]
    reward: NDArray[Any]
    terminated: NDArray[Any]
    truncated: NDArray[Any]

    @property
    def trajectories(self) -> int:
        return int(self.action.shape[1])

    def joined(self, later: "Experience | None") -> "Experience":
        return Experience(*(np.concatenate(pair, axis=1) for pair in zip(self, later, strict=True))) if later else self

    def select(self, trajectories: NDArray[Any] | slice) -> "Experience":
        return Experience(*(part[:, trajectories] for part in self))


class Episode(NamedTuple):
    player: int
    total: float
    length: int


class Actor:
    """The policy as it is now. Environments run on the host, so a small one runs there too, and waits for no GPU."""

    def __init__(self, agent: Weights, players: int) -> None:
        layers = in_quicker_library(policy_layers)(agent)
        mx.eval(layers)
        self._as_array: Any = np.asarray if players * sum(w.size for w, _ in layers) <= MOST_HOST_WORK else mx.asarray
        self._layers = [Dense(*map(self._as_array, layer)) for layer in layers]

    def logits(self, observations: NDArray[Any]) -> NDArray[Any]:
        with np.errstate(all="ignore"):
            logits = np.asarray(mlp(self._layers, self._as_array(observations)))
        if not np.isfinite(logits).all():
            raise TillerError(
                "The agent's policy is not finite. Fork from an earlier step, with a lower learning rate."
            )
        return logits


def collect(
    agent: Weights, players: Sequence[Player], steps: int, key: Key, control: Control
) -> tuple[Experience, list[Episode]]:
    """With the episodes that ended, in order."""
    rows, ended, random, actor = [], [], stream(*key), Actor(agent, len(players))
    for _ in range(steps):
        control.poll()
        observations = np.stack([player.observation for player in players])
        logits, follows = actor.logits(observations), [player.follows_an_end for player in players]
        actions = (logits + random.gumbel(size=logits.shape)).argmax(axis=1).astype(np.int32)
        outcomes = [player.act(action) for player, action in zip(players, actions.tolist(), strict=True)]
        reached, rewards, terminated, truncated = zip(*outcomes, strict=True)
        rows.append(
            (follows, observations, logits, actions, reached, np.array(rewards, np.float32), terminated, truncated)
        )
        ended += [Episode(index, *player.last_episode) for index, player in enumerate(players) if not player.actions]
    return Experience(*map(np.array, zip(*rows, strict=True))), ended


def play(agent: Weights, players: Sequence[Player], temperature: float, key: Key, control: Control) -> list[Episode]:
    """One whole episode each. A temperature of 0 is greedy."""
    playing, noises = list(players), {player: stream(*key, index) for index, player in enumerate(players)}
    actor = Actor(agent, len(players))
    while playing:
        control.poll()
        logits = actor.logits(np.stack([player.observation for player in playing]))
        for player, row in zip(playing, logits, strict=True):
            player.act(int((row + temperature * noises[player].gumbel(size=row.shape)).argmax()))
        playing = [player for player in playing if player.actions]
    return [Episode(index, *player.last_episode) for index, player in enumerate(players)]


def as_group(
    step: int,
    environment: str,
    played: Experience,
    reward_SB: NDArray[Any],
    scores: dict[str, NDArray[Any]],
    players: Sequence[Player],
    last_returns: Sequence[float | None],
) -> Group:
    """`scores` are each reward function's, with NaN where it did not apply."""
    names = action_names(environment, played.behaviour.shape[-1])
    logprobs_SB = np.take_along_axis(_logprobs(played), played.action[..., None], axis=-1)[..., 0]
    rollouts = []
    for index, player in enumerate(players):
        actions = played.action[:, index].tolist()
        ends = np.flatnonzero(played.terminated[:, index] | played.truncated[:, index]).tolist()
        details = {
            "observations": _rounded(played.observation[:, index]),
            "environment_rewards": _rounded(played.reward[:, index]),
            "ends": ends,
            # Where each episode ended, and where play stands. Any other step led to the next observation.
            "last_observations": _rounded(played.next_observation[[*ends, -1], index]),
            "episode_return": player.episode_return,
            "episode_length": len(player.actions),
            "last_return": last_returns[index],
        }
        summed = {
            name: None if np.isnan(each[:, index]).all() else float(np.nansum(each[:, index]))
            for name, each in scores.items()
        }
        text = ("" if max(map(len, names)) == 1 else " ").join(names[action] for action in actions)
        total = float(reward_SB[:, index].sum())
        rollouts.append(Rollout(text, actions, _rounded(logprobs_SB[:, index]), "stop", summed, total, None, details))
    return Group(step, 0, environment, None, None, {}, rollouts)


def policy_figures(played: Experience) -> Metrics:
    logprobs = _logprobs(played)
    counts = np.bincount(played.action.flatten(), minlength=logprobs.shape[-1])
    entropy = -(np.exp(logprobs) * logprobs).sum(axis=-1).mean()
    return {"entropy": float(entropy), "actions": (counts / counts.sum()).tolist()}


def _logprobs(played: Experience) -> NDArray[Any]:
    logprobs: NDArray[Any] = played.behaviour - np.logaddexp.reduce(played.behaviour, axis=-1, keepdims=True)
    return logprobs


def _rounded(values: NDArray[Any]) -> list[Any]:
    return list(values.astype(float).round(_DIGITS_KEPT).tolist())
