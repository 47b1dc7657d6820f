"""One update of the agent: the rule's targets, the loss against them with its gradient, and a clipped Adam step."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from engine.core.state import under
from engine.experiments.disco.agent import Outputs, backward, forward, policy_logits
from engine.experiments.disco.layers import Distribution, LstmState, Weights, of_action
from engine.experiments.disco.rule import Rule, Targets
from engine.experiments.disco.values import Batch, Moments, Values, action_values, estimate, moment_weight, two_hot
from engine.host.arrays import Array, in_quicker_library, library_of

# One for each of the agent's outputs, in their order.
TERMS = ("policy", "y", "z", "next_policy", "value")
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
        return mx.asarray(_state_values(self.agent, self.target, observation_BF))


class _Term(NamedTuple):
    loss_TB: Array
    cotangent_TBF: Array


class Update(NamedTuple):
    """If the gradient is not finite, `gradient_norm` is None and `learner` is as it was."""

    learner: Learner
    loss: float
    terms: dict[str, float]
    gradient_norm: float | None
    mean_value: float
    gradient: Weights
    values: Values
    targets: Targets


def update(learner: Learner, rule: Rule, batch: Batch, learning_rate: float) -> Update:
    """A GPU is handed all of it at once, and one array is read back."""
    count = learner.updates + 1
    numbers = mx.array(moment_weight(count)), adam_numbers(count, learning_rate)
    arrays, figures, gradient, values, targets = _worked_out(learner.arrays(), rule.weights, tuple(batch), *numbers)
    arrays = {name: mx.asarray(each) for name, each in arrays.items()}
    mx.eval(arrays, figures)
    loss, norm, mean_value, *terms = figures.tolist()
    is_finite = math.isfinite(norm + loss)
    return Update(
        Learner.from_arrays(arrays, count) if is_finite else learner,
        loss,
        dict(zip(TERMS, terms, strict=True)),
        norm if is_finite else None,
        mean_value,
        gradient,
        values,
        targets,
    )


@partial(in_quicker_library, compiles=True)
def _worked_out(
    arrays: Weights, rule: Weights, given: tuple[Array, ...], weight: Array, numbers: Array
) -> tuple[Weights, Array, Weights, Values, Targets]:
    """All that changes between updates comes in as arrays, so it is compiled once for each shape of batch."""
    xp, learner, batch = library_of(numbers), Learner.from_arrays(arrays, 0), Batch(*given)
    of_target = forward(learner.target, batch.observation_SBF)[0]
    outputs, trail = forward(learner.agent, batch.observation_SBF)
    values = estimate(batch, outputs, of_target, learner.moments, weight)
    targets, lifetime = Rule(rule).targets(batch, outputs, of_target, values, learner.lifetime)
    terms, cotangents = loss_terms(batch, outputs, targets, values.return_TB)
    gradient = backward(learner.agent, trail, batch.action_SB[:-1], cotangents)
    norm = xp.sqrt(xp.stack([each.reshape(-1) @ each.reshape(-1) for each in gradient.values()]).sum())
    moved = replace(adam_step(learner, gradient, numbers), moments=values.moments, lifetime=lifetime)
    figures = xp.concatenate([xp.stack([terms.sum(), norm, values.value_SB.mean()]), terms])
    return moved.arrays(), figures, gradient, values, targets


@in_quicker_library
def _state_values(agent: Weights, target: Weights, observation_BF: Array) -> Array:
    policy_BA = Distribution.of(policy_logits(agent, observation_BF)).probabilities
    return (policy_BA * action_values(forward(target, observation_BF)[0].q)).sum(axis=-1)


def loss_terms(batch: Batch, outputs: Outputs, targets: Targets, return_TB: Array) -> tuple[Array, dict[str, Array]]:
    """Each of `TERMS` is a mean over the transitions, less those that begin an episode, as the authors compute it."""
    xp, action_TB, goes_on_SB = library_of(return_TB), batch.action_SB[:-1], batch.goes_on_SB

    def taken(belief: Distribution) -> Distribution:
        return Distribution(*(of_action(part, action_TB) for part in belief))

    terms = [
        _kl(targets.policy_TBA, _at(outputs.policy, slice(-1))),
        _kl(targets.y_TBF, _at(outputs.y, slice(-1))),
        _kl(targets.z_TBF, taken(outputs.z)),
        _kl(_at(outputs.policy, slice(1, None)), taken(outputs.next_policy)),
        _cross_entropy(two_hot(return_TB), taken(outputs.q)),
    ]
    share_TB = goes_on_SB[:-1] / xp.maximum(goes_on_SB[:-1].sum(), 1)
    shares = [share_TB, share_TB, share_TB, share_TB * goes_on_SB[1:], share_TB * _VALUE_WEIGHT]
    weighted = dict(zip(Outputs._fields, zip(terms, shares, strict=True), strict=True))
    losses = xp.stack([(term.loss_TB * share).sum() for term, share in weighted.values()])
    return losses, {head: term.cotangent_TBF * share[..., None] for head, (term, share) in weighted.items()}


def _at(belief: Distribution, steps: slice) -> Distribution:
    return Distribution(*(part[steps] for part in belief))


def _kl(target: Distribution, belief: Distribution) -> _Term:
    apart = (target.probabilities * (target.logits - belief.logits)).sum(axis=-1)
    return _Term(apart + (belief.log_total - target.log_total), belief.probabilities - target.probabilities)


def _cross_entropy(shares: Array, belief: Distribution) -> _Term:
    return _Term(belief.log_total - (shares * belief.logits).sum(axis=-1), belief.probabilities - shares)


def adam_numbers(count: int, learning_rate: float) -> mx.array:
    """Adam's two corrections are taken out of the work on each weight, and put on the rate, the clip and epsilon."""
    first, second = 1 - _BETAS[0] ** count, math.sqrt(1 - _BETAS[1] ** count)
    return mx.array([learning_rate * second / first, first / second, _EPSILON * second])


def adam_step(learner: Learner, gradient: Weights, numbers: Array) -> Learner:
    """Each element of Adam's direction is clipped to ±1. The target copy follows the weights from before the step."""
    xp, (rate, clip, epsilon), agent, target, m, v = library_of(numbers), numbers, {}, {}, {}, {}
    for name, weight in learner.agent.items():
        m[name] = _blended(learner.m[name], gradient[name], _BETAS[0])
        v[name] = _blended(learner.v[name], xp.square(gradient[name]), _BETAS[1])
        agent[name] = xp.clip(m[name] / (xp.sqrt(v[name]) + epsilon), -clip, clip) * -rate + weight
        target[name] = _blended(learner.target[name], weight, _TARGET_KEEPS)
    return replace(learner, agent=agent, target=target, m=m, v=v)


def _blended(old: Array, new: Array, kept: float) -> Array:
    """In this form NumPy allocates one array, not three."""
    blend = new - old
    blend *= 1 - kept
    blend += old
    return blend
