"""Plays the agent in its environments, and keeps what happened: for the update, and as a group of rollouts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from engine.core.control import Control
from engine.core.errors import TillerError
from engine.core.randomness import Key, stream
from engine.core.records import Group, Metrics, Rollout, action_names
from engine.experiments.disco.agent import policy_layers
from engine.experiments.disco.environments import Player
from engine.experiments.disco.layers import Dense, Weights, mlp
from engine.host.arrays import in_quicker_library

_DIGITS_KEPT = 4
# Of multiplications for one step of all environments. Beyond it, the work outweighs a round trip to the device.
MOST_HOST_WORK = 1 << 25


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
    def ended(self) -> NDArray[Any]:
        return np.asarray(self.terminated | self.truncated)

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
        ends = np.flatnonzero(played.ended[:, index]).tolist()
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
