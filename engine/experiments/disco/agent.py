"""The agent: a torso with a policy, and predictions whose meaning the rule decides."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx

from engine.experiments.disco.layers import Dense, LstmState, Weights, lstm_step, mlp, truncated_normal

PREDICTIONS = 600
LARGEST_BIN = 300
_HEAD_DEVIATION = 0.01


class Outputs(NamedTuple):
    """All are logits. The last three have a row for each action that was asked about."""

    policy: mx.array
    y: mx.array
    z: mx.array
    next_policy: mx.array
    q: mx.array


def new_agent(inputs: int, actions: int, torso: Sequence[int], lstm_size: int, head_size: int, seed: int) -> Weights:
    shapes = {f"torso.{index}": shape for index, shape in enumerate(pairwise([inputs, *torso]))}
    shapes |= {"policy": (torso[-1], actions), "y": (torso[-1], PREDICTIONS)}
    shapes |= {"root": (torso[-1], lstm_size), "cell": (actions + lstm_size, 4 * lstm_size)}
    for head, outputs in {"z": PREDICTIONS, "next_policy": actions, "q": 2 * LARGEST_BIN + 1}.items():
        shapes |= {f"{head}.0": (lstm_size, head_size), f"{head}.1": (head_size, outputs)}
    weights = {}
    for name, shape in shapes.items():
        deviation = _HEAD_DEVIATION if name in ("policy", "y") else shape[0] ** -0.5
        weights[f"{name}.w"] = truncated_normal(shape, deviation, (seed, "agent", name))
        weights[f"{name}.b"] = mx.zeros(shape[1])
    return weights


def policy_logits(agent: Weights, observation: mx.array) -> mx.array:
    return _layer(agent, "policy")(mlp(_stack(agent, "torso"), observation))


def forward(agent: Weights, observation: mx.array, action: mx.array | None = None) -> Outputs:
    """About every action, or with `action` about that one alone."""
    embedding, identity = mlp(_stack(agent, "torso"), observation), mx.eye(agent["policy.b"].size)
    root = _layer(agent, "root")(embedding)[..., None, :]
    asked = (
        mx.broadcast_to(identity, (*root.shape[:-2], *identity.shape))
        if action is None
        else identity[action][..., None, :]
    )
    start = (mx.broadcast_to(part, (*asked.shape[:-1], root.shape[-1])) for part in (mx.tanh(root), root))
    hidden = lstm_step(_layer(agent, "cell"), asked, LstmState(*start)).hidden
    return Outputs(
        *(_layer(agent, name)(embedding) for name in ("policy", "y")),
        *(mlp(_stack(agent, name), hidden) for name in ("z", "next_policy", "q")),
    )


def _layer(agent: Weights, name: str) -> Dense:
    return Dense(agent[f"{name}.w"], agent[f"{name}.b"])


def _stack(agent: Weights, name: str) -> list[Dense]:
    depth = sum(key.startswith(f"{name}.") for key in agent) // 2
    return [_layer(agent, f"{name}.{index}") for index in range(depth)]
