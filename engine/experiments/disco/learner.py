"""One update of the agent: the rule's targets, the loss against them, and a clipped Adam step."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx
from mlx import nn

from engine.experiments.disco.agent import LARGEST_BIN, forward
from engine.experiments.disco.layers import LstmState, Weights
from engine.experiments.disco.rule import Beliefs, Rule, Targets
from engine.experiments.disco.values import Batch, Moments, Values, action_values, estimate, squash

_VALUE_WEIGHT = 0.2
_TARGET_KEEPS = 0.9
_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_TREES = ("agent", "target", "m", "v")


@dataclass(frozen=True)
class Learner:
    """All that an update changes. `m` and `v` are Adam's moments."""

    agent: Weights
    target: Weights
    m: Weights
    v: Weights
    moments: Moments
    lifetime: LstmState
    updates: int

    @classmethod
    def starting_from(cls, agent: Weights, rule: Rule) -> "Learner":
        zeros = {name: mx.zeros_like(weight) for name, weight in agent.items()}
        return cls(agent, agent, zeros, zeros, Moments(mx.array(0.0), mx.array(0.0)), rule.first_lifetime(), 0)

    def arrays(self) -> Weights:
        trees = {tree: getattr(self, tree) for tree in _TREES}
        trees |= {"moments": self.moments._asdict(), "lifetime": self.lifetime._asdict()}
        return {f"{tree}/{name}": array for tree, arrays in trees.items() for name, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: Weights, updates: int) -> "Learner":
        moments, lifetime = Moments(**under("moments", arrays)), LstmState(**under("lifetime", arrays))
        agent, target, m, v = (under(tree, arrays) for tree in _TREES)
        return cls(agent, target, m, v, moments, lifetime, updates)

    def state_values(self, observation_BF: mx.array) -> mx.array:
        """The target copy's, under the agent's policy."""
        policy_BA = mx.softmax(forward(self.agent, observation_BF).policy, axis=-1)
        return (policy_BA * action_values(forward(self.target, observation_BF).q)).sum(axis=-1)


class Update(NamedTuple):
    """If the gradient is not finite, `gradient_norm` is None and `learner` is as it was."""

    learner: Learner
    loss: float
    terms: dict[str, float]
    gradient_norm: float | None
    gradient: Weights
    values: Values
    targets: Targets


def under(tree: str, arrays: Weights) -> Weights:
    """In order of name, so that sums over them round alike whether or not they came from a checkpoint."""
    return {name.removeprefix(f"{tree}/"): arrays[name] for name in sorted(arrays) if name.startswith(f"{tree}/")}


def update(learner: Learner, rule: Rule, batch: Batch, learning_rate: float) -> Update:
    outputs = [forward(weights, batch.observation_SBF) for weights in (learner.agent, learner.target)]
    values = estimate(batch, outputs[0], outputs[1], learner.moments, learner.updates + 1)
    targets, lifetime = rule.targets(batch, Beliefs.of(outputs[0]), Beliefs.of(outputs[1]), values, learner.lifetime)

    def loss_of(agent: Weights) -> tuple[mx.array, Weights]:
        terms = loss_terms(agent, batch, targets, outputs[0].policy[1:], values.return_TB)
        return mx.stack(list(terms.values())).sum(), terms

    (loss, terms), gradient = mx.value_and_grad(loss_of)(learner.agent)
    norm = mx.stack([gradient[name].flatten() @ gradient[name].flatten() for name in sorted(gradient)]).sum().sqrt()
    moved = replace(adam_step(learner, gradient, learning_rate), moments=values.moments, lifetime=lifetime)
    mx.eval(loss, terms, norm, moved.arrays())
    is_finite = math.isfinite(float(norm) + float(loss))
    floats = {name: float(term) for name, term in terms.items()}
    return Update(
        moved if is_finite else learner,
        float(loss),
        floats,
        float(norm) if is_finite else None,
        gradient,
        values,
        targets,
    )


def loss_terms(
    agent: Weights, batch: Batch, targets: Targets, next_policy_TBA: mx.array, return_TB: mx.array
) -> Weights:
    """Each is a mean over the transitions, less those that begin an episode, as the authors compute it."""
    outputs = forward(agent, batch.observation_SBF[:-1], batch.action_SB[:-1])
    by_transition = {
        "policy": _kl(targets.policy_TBA, outputs.policy),
        "y": _kl(targets.y_TBF, outputs.y),
        "z": _kl(targets.z_TBF, outputs.z.squeeze(2)),
        "next_policy": (1.0 - batch.done_SB[1:]) * _kl(next_policy_TBA, outputs.next_policy.squeeze(2)),
        "value": _VALUE_WEIGHT * _two_hot_cross_entropy(squash(return_TB), outputs.q.squeeze(2)),
    }
    counted_TB = 1.0 - batch.done_SB[:-1]
    return {name: (term * counted_TB).sum() / mx.maximum(counted_TB.sum(), 1) for name, term in by_transition.items()}


def adam_step(learner: Learner, gradient: Weights, learning_rate: float) -> Learner:
    """Each element of Adam's direction is clipped to ±1. The target copy follows the weights from before the step."""
    count, agent, target, m, v = learner.updates + 1, {}, {}, {}, {}
    first_scale, second_scale = (1 / (1 - beta**count) for beta in _BETAS)
    for name, weight in learner.agent.items():
        m[name] = _BETAS[0] * learner.m[name] + (1 - _BETAS[0]) * gradient[name]
        v[name] = _BETAS[1] * learner.v[name] + (1 - _BETAS[1]) * gradient[name].square()
        direction = m[name] * first_scale / (mx.sqrt(v[name] * second_scale) + _EPSILON)
        agent[name] = weight - learning_rate * mx.clip(direction, -1, 1)
        target[name] = _TARGET_KEEPS * learner.target[name] + (1 - _TARGET_KEEPS) * weight
    return replace(learner, agent=agent, target=target, m=m, v=v, updates=count)


def _kl(target_logits: mx.array, logits: mx.array) -> mx.array:
    target = nn.log_softmax(target_logits, axis=-1)
    return mx.sum(mx.exp(target) * (target - nn.log_softmax(logits, axis=-1)), axis=-1)


def _two_hot_cross_entropy(value: mx.array, logits: mx.array) -> mx.array:
    """The value's weight is shared between the bins on either side of it."""
    position = mx.clip(value, -LARGEST_BIN, LARGEST_BIN)
    lower = mx.minimum(mx.floor(position), LARGEST_BIN - 1)
    # A value that is not finite must still give an index that exists.
    index = mx.nan_to_num(lower).astype(mx.int32)[..., None] + LARGEST_BIN + mx.arange(2)
    neighbours = mx.take_along_axis(logits, index, axis=-1)
    shares = mx.stack([1 - (position - lower), position - lower], axis=-1)
    return mx.logsumexp(logits, axis=-1) - (shares * neighbours).sum(axis=-1)
