"""The learner of the group methods."""

from collections.abc import Callable
from functools import cached_property
from pkgutil import resolve_name

import mlx.core as mx

from engine.core.records import Metrics, finite
from engine.learners.batch import Learner, LossOutput, Update
from engine.learners.planning import Groups, fix_reference_logprobs, plan_passes
from engine.methods.group import GroupMethod
from engine.objectives.group import GroupInputs, TokenCounts, kl_estimate
from engine.tokens.micro_batch import MicroBatch, per_token
from engine.tokens.sequences import TokenSequence


class GroupLearner(Learner[GroupMethod]):
    def prepare(self) -> tuple[list[MicroBatch], int]:
        self._counts = TokenCounts(sum(map(len, self.batch.sequences)), max(1, self.batch.trained_tokens))
        budget, own = self.models.policy.budget, self.control.ranks.own(self.batch.sequences)
        parts = plan_passes(budget, _chosen(own, self._has_gradient))
        self._with_reference = []
        if self.method.has_reference and not self.batch.is_of_reference:
            self._with_reference = parts + plan_passes(budget, _chosen(own, lambda each: not self._has_gradient(each)))
        fix_reference_logprobs(self.models, self._with_reference, self.control, self.method.temperature)
        return parts, self.method.num_iterations if _chosen(self.batch.sequences, self._has_gradient) else 0

    def loss(self, part: MicroBatch) -> LossOutput:
        logprobs_BT = self.models.policy.logprobs(part, self.method.temperature)
        # The first iteration's policy is the one that sampled. Its own log-probabilities, unlike the sampler's, hold
        # no rounding that a narrow clip range would take for movement.
        old_BT = part.fixed.get("old", mx.stop_gradient(logprobs_BT))
        advantages_B = mx.array([sequence.rollout.advantage or 0.0 for sequence in part.sequences])
        inputs = GroupInputs(logprobs_BT, old_BT, part.fixed.get("reference", old_BT), advantages_B, part.weights_BT())
        result = resolve_name(self.method.objective)(self.method, inputs, self._counts)
        return LossOutput(result.loss, {"clipped": result.clipped_BT.sum()}, {"old": old_BT})

    def report(self, parts: list[MicroBatch], updates: list[Update]) -> Metrics:
        ranks, tokens = self.control.ranks, sum(each.rollout.length for group in self.batch.sequences for each in group)
        kl = ranks.sum(sum(map(_summed_kl, self._with_reference))) / tokens
        clipped = sum(int(aux["clipped"]) for update in updates if update.grad_norm is not None for aux in update.aux)
        return {
            "kl": finite(kl) if self.method.has_reference else None,
            "clipped_fraction": ranks.sum(clipped) / (self._counts.tokens * self.method.num_iterations),
        }

    def _has_gradient(self, sequence: TokenSequence) -> bool:
        """Without an advantage, only a KL penalty gives it one, and only once the policy has left the reference.

        One that has none gets no pass, but still counts in the denominators.
        """
        if not sequence.trained_tokens:
            return False
        return bool(sequence.rollout.advantage or (self.method.beta and self._leaves_reference))

    @cached_property
    def _leaves_reference(self) -> bool:
        """It has already, or does so between this step's updates."""
        has_advantage = any(each.rollout.advantage for group in self.batch.sequences for each in group)
        return not self.batch.is_of_reference or (self.method.num_iterations > 1 and has_advantage)


def _chosen(groups: Groups, is_chosen: Callable[[TokenSequence], bool]) -> Groups:
    return [chosen for group in groups if (chosen := list(filter(is_chosen, group)))]


def _summed_kl(part: MicroBatch) -> float:
    sampled_BT = per_token(sequence.rollout.logprobs for sequence in part.sequences)
    kl_BT = kl_estimate(part.fixed.get("old", sampled_BT), part.fixed["reference"])
    return float(mx.where(per_token(each.written for each in part.sequences), kl_BT, 0).sum())
