"""The trainer of `sft`."""

import math

from engine.core.control import Control
from engine.core.records import Group, Metrics
from engine.learners.responses import Batch, Objective, ResponseTrainer, likelihood
from engine.objectives.likelihood import nll
from engine.tokens.tasks import Row
from engine.training.gradients import Measured

# exp() of more overflows.
_LARGEST_NLL = 700.0


class SftTrainer(ResponseTrainer):
    def _objective(self, rows: list[Row], batches: list[Batch], control: Control) -> Objective:
        tokens = sum(target.trained_tokens for row in rows for target in row.targets)

        def measure(batch: Batch) -> Measured:
            logprobs_BT = self.policy.logprobs(batch.prompts, batch.completions, 1.0)
            responses = likelihood(batch, logprobs_BT)
            found = {"logprobs": logprobs_BT, "nll": -responses.mean_B, "trained_tokens": responses.tokens_B}
            return nll(responses, tokens), found

        return measure

    def _figures(self, groups: list[Group]) -> Metrics:
        details = [group.rollouts[0].details for group in groups]
        if any(each["nll"] is None for each in details):
            return {"perplexity": None}
        tokens = sum(each["trained_tokens"] for each in details)
        mean = sum(each["nll"] * each["trained_tokens"] for each in details) / tokens
        return {"perplexity": math.exp(min(mean, _LARGEST_NLL))}
