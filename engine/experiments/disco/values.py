"""Action values, Retrace returns (Munos et al. 2016) and advantages. None of it has a gradient."""

from typing import NamedTuple

import mlx.core as mx

from engine.experiments.disco.agent import LARGEST_BIN, Outputs
from engine.experiments.disco.layers import of_action

DISCOUNT = 0.997
_TRACE_DECAY = 0.95
_MOMENT_DECAY = 0.99
_EPSILON = 0.001


class Batch(NamedTuple):
    """`reward` and `done` arrived with their step's observation, which on `done` is the next episode's first.

    `unfinished` is the value of where an episode stood when a time limit ended it, and 0 elsewhere.
    """

    observation_SBF: mx.array
    action_SB: mx.array
    behaviour_SBA: mx.array
    reward_SB: mx.array
    done_SB: mx.array
    unfinished_SB: mx.array


class Moments(NamedTuple):
    """Running means of the advantage and its square, not yet corrected for having started at 0."""

    first: mx.array
    second: mx.array


class Values(NamedTuple):
    q_SBA: mx.array
    target_q_SBA: mx.array
    value_SB: mx.array
    return_TB: mx.array
    advantage_TB: mx.array
    normal_advantage_TB: mx.array
    action_advantage_SBA: mx.array
    normal_action_advantage_SBA: mx.array
    moments: Moments


def squash(x: mx.array) -> mx.array:
    """`h(x) = sign(x)·(√(|x| + 1) − 1) + εx`"""
    return mx.sign(x) * (mx.sqrt(mx.abs(x) + 1) - 1) + _EPSILON * x


def unsquash(x: mx.array) -> mx.array:
    """`h⁻¹`, arranged so that no two nearly equal terms are subtracted."""
    k = mx.abs(x) + 1 + _EPSILON
    return mx.sign(x) * (mx.square(2 * k / (mx.sqrt(1 + 4 * _EPSILON * k) + 1)) - 1)


def action_values(q_logits: mx.array) -> mx.array:
    return unsquash(mx.softmax(q_logits, axis=-1) @ mx.arange(-LARGEST_BIN, LARGEST_BIN + 1, dtype=q_logits.dtype))


def estimate(batch: Batch, agent: Outputs, target: Outputs, moments: Moments, batches_seen: int) -> Values:
    """`batches_seen` counts this one. Both state values are under the agent's policy."""
    policy_SBA, q_SBA, target_q_SBA = mx.softmax(agent.policy, axis=-1), action_values(agent.q), action_values(target.q)
    target_value_SB = (policy_SBA * target_q_SBA).sum(axis=-1)
    ratio_SB = of_action(policy_SBA, batch.action_SB) / of_action(
        mx.softmax(batch.behaviour_SBA, axis=-1), batch.action_SB
    )
    return_TB = _retrace(batch, target_value_SB, of_action(target_q_SBA, batch.action_SB), ratio_SB)
    advantage_TB, action_advantage_SBA = return_TB - target_value_SB[:-1], target_q_SBA - target_value_SB[..., None]

    seen = advantage_TB.mean(), advantage_TB.square().mean()
    moments = Moments(
        *(_MOMENT_DECAY * old + (1 - _MOMENT_DECAY) * new for old, new in zip(moments, seen, strict=True))
    )
    mean, square = (moment / (1 - _MOMENT_DECAY**batches_seen) for moment in moments)
    scale = mx.sqrt(mx.maximum(square - mean.square(), 0) + 1e-12) + 1e-6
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


def _retrace(batch: Batch, value_SB: mx.array, taken_q_SB: mx.array, ratio_SB: mx.array) -> mx.array:
    """`G_t = r_t + d_t·(V_{t+1} + c_{t+1}·(G_{t+1} − Q_{t+1}))`, with no trace beyond the last transition."""
    discount_SB = DISCOUNT * mx.logical_not(batch.done_SB)
    one_step_SB = batch.reward_SB + DISCOUNT * batch.unfinished_SB + discount_SB * value_SB
    trace_SB = discount_SB * _TRACE_DECAY * mx.minimum(1, ratio_SB)
    returns = [one_step_SB[-1]]
    for step in range(len(value_SB) - 2, 0, -1):
        returns.append(one_step_SB[step] + trace_SB[step] * (returns[-1] - taken_q_SB[step]))
    return mx.stack(returns[::-1])
