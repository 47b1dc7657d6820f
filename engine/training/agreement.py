"""Whether the trainer scores the sampled tokens as the sampler did. If not, its gradient is of another policy."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from engine.core.control import Control
from engine.core.records import Metrics
from engine.host.device import float32_tolerance
from engine.learners.planning import with_prefixes
from engine.models.passes.training_mode import training_mode
from engine.models.policy import Policy
from engine.models.weights.precision import float_type
from engine.tokens.micro_batch import MicroBatch

# The most that rounding moves a log-probability on average, at temperature 1. docs/results.md has what was measured.
_ROUNDING = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15}
# One token's may be moved this many times further, which a mean of few tokens does not even out.
_SPREAD = 5


@dataclass(frozen=True)
class Gap:
    """The mean absolute difference of log-probabilities over all ranks' tokens, and the most that rounding explains."""

    size: float
    limit: float

    @property
    def is_explained(self) -> bool:
        return self.size <= self.limit


def gap_of(policy: Policy, scored: Iterable[tuple[MicroBatch, mx.array]], control: Control) -> Gap | None:
    """From each pass with its log-probabilities. It is None if they hold no sampled token."""
    if (sampling := policy.settings.method.sampling) is None:
        return None
    summed, tokens = 0.0, 0
    for part, logprobs_BT in scored:
        for sequence, logprobs_T in zip(part.sequences, np.array(logprobs_BT, np.float64), strict=True):
            if sampled := sequence.rollout.logprobs:
                differences = np.abs(logprobs_T[sequence.reply_targets] - sampled)[np.flatnonzero(sequence.written)]
                summed, tokens = summed + float(differences.sum()), tokens + len(differences)
    rounding = max(_ROUNDING[float_type(policy.network)], float32_tolerance(_ROUNDING["float32"]))
    sums, counts, roundings = zip(*control.ranks.exchange([summed, tokens, rounding]), strict=True)
    if not (tokens := sum(counts)):
        return None
    limit = max(roundings) * (1 + _SPREAD / math.sqrt(tokens)) / min(1.0, sampling.temperature)
    return Gap(sum(sums) / tokens if math.isfinite(sum(sums)) else math.inf, limit)


def measured_gap(policy: Policy, parts: list[MicroBatch], control: Control) -> Gap:
    """From passes of its own, which are made as a gradient's are, but with no dropout."""
    sampling, scored = policy.settings.method.sampling, []
    assert sampling
    with policy.arithmetic():
        for part in with_prefixes(policy, parts, control):
            with training_mode(policy.network):
                scored.append((part, policy.logprobs(part, sampling.temperature)))
            mx.eval(scored[-1][1])
    gap = gap_of(policy, scored, control)
    assert gap
    return gap


def disagreements(metrics: Metrics) -> list[str]:
    """What a step's metrics say against this machine, for the doctor's report."""
    if not (found := metrics.get("disagreement")):
        return []
    where = "on the fast paths" if found["fell_back"] else "even on the plain path"
    return [f"the trainer disagrees with the sampler by {found['gap'] or math.inf:.2g}, {where}"]
