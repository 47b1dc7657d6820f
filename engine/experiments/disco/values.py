"""Action values, Retrace returns (Munos et al. 2016) and advantages. None of it has a gradient."""

from typing import NamedTuple

from engine.experiments.disco.agent import LARGEST_BIN, Outputs
from engine.experiments.disco.layers import Distribution, of_action, times
from engine.host.arrays import Array, library_of

DISCOUNT = 0.997
_TRACE_DECAY = 0.95
_MOMENT_DECAY = 0.99
_EPSILON = 0.001


class Batch(NamedTuple):
    """`reward` and `done` arrived with their step's observation, which on `done` is the next episode's first.

    `unfinished` is the value of where an episode stood when a time limit ended it, and 0 elsewhere.
    """

    observation_SBF: Array
    action_SB: Array
    behaviour_SBA: Array
    reward_SB: Array
    done_SB: Array
    unfinished_SB: Array

    @property
    def goes_on_SB(self) -> Array:
        return 1 - self.done_SB.astype(self.reward_SB.dtype)

    @property
    def behaviour_policy_SBA(self) -> Array:
        return Distribution.of(self.behaviour_SBA).probabilities


class Moments(NamedTuple):
    """Running means of the advantage and its square, not yet corrected for having started at 0."""

    first: Array
    second: Array


class Values(NamedTuple):
    q_SBA: Array
    target_q_SBA: Array
    value_SB: Array
    return_TB: Array
    advantage_TB: Array
    normal_advantage_TB: Array
    action_advantage_SBA: Array
    normal_action_advantage_SBA: Array
    moments: Moments


def squash(x: Array) -> Array:
    """`h(x) = sign(x)·(√(|x| + 1) − 1) + εx`"""
    xp = library_of(x)
    return xp.sign(x) * (xp.sqrt(abs(x) + 1) - 1) + _EPSILON * x


def unsquash(x: Array) -> Array:
    """`h⁻¹`, arranged so that no two nearly equal terms are subtracted."""
    xp, k = library_of(x), abs(x) + 1 + _EPSILON
    return xp.sign(x) * (xp.square(2 * k / (xp.sqrt(1 + 4 * _EPSILON * k) + 1)) - 1)


def _bins_like(array: Array) -> Array:
    return library_of(array).arange(-LARGEST_BIN, LARGEST_BIN + 1, dtype=array.dtype)


def two_hot(value: Array) -> Array:
    """The squashed value's weight is shared between the bins on either side of it."""
    xp, squashed = library_of(value), squash(value)
    return xp.maximum(1 - abs(xp.clip(squashed, -LARGEST_BIN, LARGEST_BIN)[..., None] - _bins_like(squashed)), 0)


def action_values(q: Distribution) -> Array:
    return unsquash(times(q.probabilities, _bins_like(q.probabilities))[..., 0])


def moment_weight(batches_seen: int) -> float:
    """How much of the running moments comes from batches, and not from the 0 that they started at."""
    return 1 - _MOMENT_DECAY**batches_seen


def estimate(batch: Batch, agent: Outputs, target: Outputs, moments: Moments, weight: Array) -> Values:
    """`weight` is the `moment_weight` once this batch is seen. Both state values are under the agent's policy."""
    xp, policy_SBA = library_of(batch.reward_SB), agent.policy.probabilities
    q_SBA, target_q_SBA = action_values(agent.q), action_values(target.q)
    target_value_SB = (policy_SBA * target_q_SBA).sum(axis=-1)
    ratio_SB = of_action(policy_SBA, batch.action_SB) / of_action(batch.behaviour_policy_SBA, batch.action_SB)
    return_TB = _retrace(batch, target_value_SB, of_action(target_q_SBA, batch.action_SB), ratio_SB)
    advantage_TB, action_advantage_SBA = return_TB - target_value_SB[:-1], target_q_SBA - target_value_SB[..., None]

    seen = advantage_TB.mean(), xp.square(advantage_TB).mean()
    moments = Moments(
        *(_MOMENT_DECAY * old + (1 - _MOMENT_DECAY) * new for old, new in zip(moments, seen, strict=True))
    )
    mean, square = (moment / weight for moment in moments)
    scale = xp.sqrt(xp.maximum(square - mean * mean, 0) + 1e-12) + 1e-6
    return Values(
        q_SBA,
        target_q_SBA,
        (policy_SBA * q_SBA).sum(axis=-1),
        return_TB,
        advantage_TB,
        (advantage_TB - mean) / scale,
        action_advantage_SBA,
        (action_advantage_SBA - mean) / scale,
        moments,
    )


def _retrace(batch: Batch, value_SB: Array, taken_q_SB: Array, ratio_SB: Array) -> Array:
    """`G_t = r_t + d_t·(V_{t+1} + c_{t+1}·(G_{t+1} − Q_{t+1}))`, with no trace beyond the last transition."""
    xp, discount_SB = library_of(value_SB), DISCOUNT * batch.goes_on_SB
    one_step_SB = batch.reward_SB + DISCOUNT * batch.unfinished_SB + discount_SB * value_SB
    trace_SB = discount_SB * _TRACE_DECAY * xp.minimum(1, ratio_SB)
    returns = [one_step_SB[-1]]
    for step in range(len(value_SB) - 2, 0, -1):
        returns.append(one_step_SB[step] + trace_SB[step] * (returns[-1] - taken_q_SB[step]))
    return xp.stack(returns[::-1])
