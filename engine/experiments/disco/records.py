"""A step's play as the records that every method keeps: a group, with a rollout for each environment."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.core.records import Group, Metrics, Rollout, action_names
from engine.experiments.disco.environments import Player
from engine.experiments.disco.experience import Experience

_DIGITS_KEPT = 4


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
