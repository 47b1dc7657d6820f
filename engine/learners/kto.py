"""The learner of `kto`. `Δ` is a summed log-probability less the reference's."""

import mlx.core as mx

from engine.learners.batch import LossOutput
from engine.learners.planning import fix_logprobs
from engine.learners.responses import ResponseLearner
from engine.methods.kto import Kto
from engine.objectives.kto import kto_loss, reference_point
from engine.objectives.likelihood import Likelihood
from engine.tokens.micro_batch import MicroBatch
from engine.tokens.sequences import TokenSequence


class KtoLearner(ResponseLearner[Kto]):
    def prepare(self) -> tuple[list[MicroBatch], int]:
        self._z = self._reference_point()
        return super().prepare()

    def loss(self, part: MicroBatch) -> LossOutput:
        logprobs_BT = self.models.policy.logprobs(part)
        sum_B = _summed(part, logprobs_BT)
        delta_B = sum_B - _summed(part, part.fixed["reference"])
        labels_B = mx.array([sequence.rollout.details["label"] for sequence in part.sequences])
        loss = kto_loss(self.method, delta_B, labels_B, self._z, sum(map(len, self.batch.sequences)))
        aux = {"logprobs": logprobs_BT, "logprob": sum_B, "reward": self.method.beta * delta_B}
        return LossOutput(loss, aux | {"z": mx.full(len(delta_B), self._z)})

    def _reference_point(self) -> float:
        """Each row's prompt is given the replies of the row before it. One row alone has no other, and gets 0."""
        groups = self.batch.sequences
        mismatched = [
            [
                TokenSequence.replying(own[0].prompt, each.reply, each.weights[len(each.prompt) :], each.rollout)
                for each in other
            ]
            for own, other in zip(groups, groups[-1:] + groups[:-1], strict=True)
            if other is not own
        ]
        parts = self._plan(mismatched)
        fix_logprobs("policy", self.models.policy, parts, self.control)
        deltas_B = (_summed(part, part.fixed["policy"]) - _summed(part, part.fixed["reference"]) for part in parts)
        of_ranks = self.control.ranks.exchange([float(delta) for delta_B in deltas_B for delta in delta_B])
        return reference_point([delta for deltas in of_ranks for delta in deltas])


def _summed(part: MicroBatch, logprobs_BT: mx.array) -> mx.array:
    return Likelihood.of(logprobs_BT, part.weights_BT()).sum_B
