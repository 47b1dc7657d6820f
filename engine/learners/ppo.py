"""The learner of `ppo`. Advantages are estimated in float64, and whitened over all ranks' tokens.

Only the model's tokens are actions: an estimate passes over an environment's as if they took no time.
"""

from statistics import fmean

import mlx.core as mx
import numpy as np

from engine.core.events import GroupsUpdated
from engine.core.records import Metrics, finite
from engine.learners.batch import Learner, LossOutput, Update
from engine.learners.planning import fix_reference_logprobs, plan_passes, with_prefixes
from engine.methods.ppo import Ppo
from engine.objectives.ppo import generalised_advantages, ppo_loss, token_rewards, whitened
from engine.tokens.micro_batch import MicroBatch, per_token
from engine.tokens.sequences import TokenSequence


class PpoLearner(Learner[Ppo]):
    def prepare(self) -> tuple[list[MicroBatch], int]:
        control, policy = self.control, self.models.policy
        parts = plan_passes(policy.budget, control.ranks.own(self.batch.sequences))
        fix_reference_logprobs(self.models, parts, control, self.method.temperature)
        for part in with_prefixes(policy, parts, control):
            self._estimate_advantages(part)
        self._share_estimates()
        sequences = [sequence for group in self.batch.sequences for sequence in group]
        for sequence, advantages in zip(sequences, whitened(self._all("advantages")), strict=True):
            sequence.fixed["advantages"], rollout = advantages, sequence.rollout
            # A rollout's advantage is the mean of its tokens', and its value what the head expected before the first.
            rollout.advantage = finite(fmean(advantages))
            rollout.details = {
                "kl": finite(float(sequence.fixed["kl"].sum())),
                "value": finite(float(sequence.fixed["values"][0])),
            }
        control.emit(GroupsUpdated(self.batch.groups))
        return parts, self.method.num_ppo_epochs

    def loss(self, part: MicroBatch) -> LossOutput:
        def fixed_BT(name: str) -> mx.array:
            return per_token(_in_place(each, name) for each in part.sequences)

        logprobs_BT, values_BT = self.models.policy.logprobs_and_head(part, self.method.temperature)
        result = ppo_loss(
            self.method,
            logprobs_BT,
            values_BT,
            old_logprobs_BT=fixed_BT("logprobs"),
            old_values_BT=fixed_BT("values"),
            advantages_BT=fixed_BT("advantages"),
            returns_BT=fixed_BT("returns"),
            weights_BT=part.weights_BT(),
            step_tokens=self.batch.trained_tokens,
        )
        aux = {"policy_loss": result.policy_loss, "value_loss": result.value_loss, "clipped": result.clipped_BT.sum()}
        return LossOutput(result.loss, aux, {"old": part.fixed.get("old", logprobs_BT)})

    def report(self, parts: list[MicroBatch], updates: list[Update]) -> Metrics:
        def summed(update: Update, name: str) -> float:
            return self.control.ranks.sum(sum(float(aux[name]) for aux in update.aux))

        tokens_of_epochs = max(self.batch.trained_tokens, 1) * self.method.num_ppo_epochs
        clipped = (summed(update, "clipped") / tokens_of_epochs for update in updates if update.grad_norm is not None)
        returns, values = (np.concatenate(self._all(name)) for name in ("returns", "values"))
        return {
            "clipped_fraction": sum(clipped, 0.0),
            **{name: finite(summed(updates[0], name)) for name in ("policy_loss", "value_loss")},
            "kl": finite(sum(float(each.sum()) for each in self._all("kl")) / len(values)),
            "value": finite(fmean(values)),
            "explained_variance": finite(1 - (returns - values).var() / returns.var()) if returns.var() else None,
        }

    def _all(self, name: str) -> list[np.ndarray]:
        return [sequence.fixed[name] for group in self.batch.sequences for sequence in group]

    def _estimate_advantages(self, part: MicroBatch) -> None:
        method = self.method
        arrays = (*self.models.policy.logprobs_and_head(part, method.temperature), part.fixed["reference"])
        for sequence, *rows in zip(part.sequences, *(np.array(array, np.float64) for array in arrays), strict=True):
            logprobs_T, values_T, reference_T = (row[np.flatnonzero(sequence.written)] for row in rows)
            rewards_T = token_rewards(sequence.rollout.reward or 0.0, logprobs_T, reference_T, method.kl_coef)
            advantages_T = generalised_advantages(rewards_T, values_T, method.gamma, method.lam)
            sequence.fixed = {"logprobs": logprobs_T, "values": values_T, "kl": logprobs_T - reference_T}
            sequence.fixed |= {"advantages": advantages_T, "returns": advantages_T + values_T}

    def _share_estimates(self) -> None:
        """Each rank has made those of its own groups."""
        ranks, groups = self.control.ranks, self.batch.sequences
        if ranks.size > 1:
            own = [
                [{name: array.tolist() for name, array in each.fixed.items()} for each in group]
                for group in ranks.own(groups)
            ]
            for group, estimates in zip(groups, ranks.gather(own), strict=True):
                for sequence, fixed in zip(group, estimates, strict=True):
                    sequence.fixed = {name: np.array(values) for name, values in fixed.items()}


def _in_place(sequence: TokenSequence, name: str) -> np.ndarray:
    """A value for each token of the reply, from those of the model's own."""
    values_T = np.zeros(len(sequence.reply))
    values_T[np.flatnonzero(sequence.written)] = sequence.fixed[name]
    return values_T
