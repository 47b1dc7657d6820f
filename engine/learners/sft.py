"""The learner of `sft`."""

from engine.learners.batch import LossOutput
from engine.learners.responses import ResponseLearner
from engine.methods.sft import Sft
from engine.objectives.likelihood import Likelihood, nll
from engine.tokens.micro_batch import MicroBatch


class SftLearner(ResponseLearner[Sft]):
    def loss(self, part: MicroBatch) -> LossOutput:
        logprobs_BT = self.models.policy.logprobs(part)
        responses = Likelihood.of(logprobs_BT, part.weights_BT())
        aux = {"logprobs": logprobs_BT, "nll": -responses.mean_B, "trained_tokens": responses.tokens_B}
        return LossOutput(nll(responses, self.batch.trained_tokens), aux)
