"""The agent: a torso with a policy, and predictions whose meaning the rule decides."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx

from engine.experiments.disco.layers import (
    Dense,
    Distribution,
    Gates,
    LstmState,
    Weights,
    mlp,
    mlp_trail,
    of_action,
    one_hot,
    times,
    truncated_normal,
)
from engine.host.arrays import Array, library_of

PREDICTIONS = 600
LARGEST_BIN = 300
_HEAD_DEVIATION = 0.01
_OF_EMBEDDING, _OF_ACTION = ("policy", "y"), ("z", "next_policy", "q")


class Outputs(NamedTuple):
    """The last three have a row for each action."""

    policy: Distribution
    y: Distribution
    z: Distribution
    next_policy: Distribution
    q: Distribution


class Trail(NamedTuple):
    """What a pass leaves for its gradient: the inputs of the layers, and the action LSTM's start and gates."""

    torso: list[Array]
    start: LstmState
    gates: Gates
    heads: dict[str, list[Array]]


def new_agent(inputs: int, actions: int, torso: Sequence[int], lstm_size: int, head_size: int, seed: int) -> Weights:
    shapes = {f"torso.{index}": shape for index, shape in enumerate(pairwise([inputs, *torso]))}
    shapes |= {"policy": (torso[-1], actions), "y": (torso[-1], PREDICTIONS)}
    shapes |= {"root": (torso[-1], lstm_size), "cell": (actions + lstm_size, 4 * lstm_size)}
    for head, outputs in {"z": PREDICTIONS, "next_policy": actions, "q": 2 * LARGEST_BIN + 1}.items():
        shapes |= {f"{head}.0": (lstm_size, head_size), f"{head}.1": (head_size, outputs)}
    weights = {}
    for name, shape in shapes.items():
        deviation = _HEAD_DEVIATION if name in _OF_EMBEDDING else shape[0] ** -0.5
        weights[f"{name}.w"] = truncated_normal(shape, deviation, (seed, "agent", name))
        weights[f"{name}.b"] = mx.zeros(shape[1])
    return weights


def policy_logits(agent: Weights, observation: Array) -> Array:
    return _layer(agent, "policy")(mlp(_stack(agent, "torso"), observation))


def policy_layers(agent: Weights) -> list[Dense]:
    """The policy as a perceptron. No ReLU follows the torso's last layer, so the policy's is folded into it."""
    *inner, last = _stack(agent, "torso")
    policy = _layer(agent, "policy")
    return [*inner, Dense(last.w @ policy.w, policy(last.b))]


def forward(agent: Weights, observation: Array) -> tuple[Outputs, Trail]:
    torso, cell, actions = mlp_trail(_stack(agent, "torso"), observation), _layer(agent, "cell"), agent["policy.b"].size
    root = _layer(agent, "root")(torso[-1])
    start = LstmState(library_of(root).tanh(root), root)
    # The LSTM starts from the same state for every action, and an action's one-hot input picks out one row.
    gates = Gates.of(times(start.hidden, cell.w[actions:])[..., None, :] + (cell.w[:actions] + cell.b))
    hidden = gates.step(root[..., None, :]).hidden
    heads = {name: mlp_trail(_stack(agent, name), hidden) for name in _OF_ACTION}
    logits = [*(_layer(agent, name)(torso[-1]) for name in _OF_EMBEDDING), *(trail.pop() for trail in heads.values())]
    return Outputs(*map(Distribution.of, logits)), Trail(torso, start, gates, heads)


def backward(agent: Weights, trail: Trail, action_TB: Array, cotangents: dict[str, Array]) -> Weights:
    """The gradient, from the cotangent of each head's logits, for the first T steps and the actions taken in them.

    It is written out so that NumPy can run it: on a CPU, an update that MLX differentiates takes about four times
    as long. A test holds it to MLX's own gradient.
    """
    xp, steps, actions = library_of(action_TB), len(action_TB), agent["policy.b"].size
    gradient: Weights = {}

    def through(name: str, x: Array, cotangent: Array, to_input: bool = True) -> Array:
        layer = _layer(agent, name)
        gradient[f"{name}.w"], gradient[f"{name}.b"] = layer.gradient(x, cotangent)
        return times(cotangent, layer.w.T) if to_input else None

    def through_stack(name: str, inputs: list[Array], cotangent: Array, to_input: bool = True) -> Array:
        for index in range(len(inputs) - 1, 0, -1):
            cotangent = through(f"{name}.{index}", inputs[index], cotangent) * (inputs[index] > 0)
        return through(f"{name}.0", inputs[0], cotangent, to_input)

    def taken(parts: Sequence[Array]) -> list[Array]:
        return [of_action(part, action_TB) for part in parts]

    *torso, embedding = (part[:steps] for part in trail.torso)
    start = LstmState(*(part[:steps] for part in trail.start))
    of_hidden = sum(through_stack(name, taken(trail.heads[name]), cotangents[name]) for name in _OF_ACTION)
    of_gates, of_root = Gates(*taken(trail.gates)).cotangents(start.cell, of_hidden)
    of_inputs = through("cell", xp.concatenate([one_hot(action_TB, actions), start.hidden], axis=-1), of_gates)
    of_root += of_inputs[..., actions:] * (1 - start.hidden * start.hidden)
    of_embedding = through("root", embedding, of_root)
    for name in _OF_EMBEDDING:
        of_embedding += through(name, embedding, cotangents[name])
    through_stack("torso", torso, of_embedding, to_input=False)
    return gradient


def _layer(agent: Weights, name: str) -> Dense:
    return Dense(agent[f"{name}.w"], agent[f"{name}.b"])


def _stack(agent: Weights, name: str) -> list[Dense]:
    depth = sum(key.startswith(f"{name}.") for key in agent) // 2
    return [_layer(agent, f"{name}.{index}") for index in range(depth)]
