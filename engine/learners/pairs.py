"""The learners of pairs. A micro-batch holds a chosen and a rejected sequence in turn. Axis letter: P pairs."""

from pkgutil import resolve_name

import mlx.core as mx

from engine.learners.batch import LossOutput
from engine.learners.responses import ResponseLearner
from engine.methods.pairs import PairMethod
from engine.methods.reward import Reward
from engine.objectives.likelihood import Likelihood
from engine.objectives.pairs import PairCounts, PairInputs, ranking_loss
from engine.tokens.micro_batch import MicroBatch

_CHOSEN, _REJECTED = slice(0, None, 2), slice(1, None, 2)


class PairLearner(ResponseLearner[PairMethod]):
    def loss(self, part: MicroBatch) -> LossOutput:
        logprobs_BT, weights_BT, pairs = self.models.policy.logprobs(part), part.weights_BT(), self.batch.sequences
        both = Likelihood.of(logprobs_BT, weights_BT)
        reference = Likelihood.of(part.fixed["reference"], weights_BT) if part.fixed else None
        inputs = PairInputs(
            both[_CHOSEN], both[_REJECTED], (reference[_CHOSEN], reference[_REJECTED]) if reference else None
        )
        counts = PairCounts(len(pairs), sum(chosen.trained_tokens for chosen, _ in pairs))
        loss, chosen_P, rejected_P = resolve_name(self.method.objective)(self.method, inputs, counts)
        return LossOutput(loss, _rewards(chosen_P, rejected_P) | {"logprobs": logprobs_BT, "logprob": both.sum_B})


class RankingLearner(ResponseLearner[Reward]):
    def loss(self, part: MicroBatch) -> LossOutput:
        scores_B = mx.where(part.weights_BT(), self.models.policy.logprobs_and_head(part)[1], 0).sum(axis=1)
        chosen_P, rejected_P = scores_B[_CHOSEN], scores_B[_REJECTED]
        return LossOutput(ranking_loss(chosen_P, rejected_P, len(self.batch.tasks)), _rewards(chosen_P, rejected_P))


def _rewards(chosen_P: mx.array, rejected_P: mx.array) -> dict[str, mx.array]:
    return {"reward": mx.stack([chosen_P, rejected_P], axis=1).flatten(), "margin": mx.repeat(chosen_P - rejected_P, 2)}
