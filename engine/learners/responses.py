"""What the learners of given responses have in common: one update, and results that are kept with each response."""

import numpy as np

from engine.core.records import Metrics, finite
from engine.learners.batch import Learner, Update
from engine.learners.planning import fix_reference_logprobs, plan_passes
from engine.methods.base import Method
from engine.tokens.micro_batch import MicroBatch
from engine.tokens.sequences import TokenSequence


class ResponseLearner[OwnMethod: Method](Learner[OwnMethod]):
    def prepare(self) -> tuple[list[MicroBatch], int]:
        return self._plan(self.batch.sequences), 1

    def report(self, parts: list[MicroBatch], updates: list[Update]) -> Metrics:
        for part, aux in zip(parts, updates[0].aux, strict=True):
            arrays = {name: np.array(array) for name, array in aux.items()}
            for row, sequence in enumerate(part.sequences):
                self._record(sequence, {name: array[row] for name, array in arrays.items()})
        self.batch.groups = self.control.ranks.gather_groups(self.control.ranks.own(self.batch.groups))
        return {}

    def _plan(self, groups: list[list[TokenSequence]]) -> list[MicroBatch]:
        parts = plan_passes(self.models.policy.budget, self.control.ranks.own(groups), divisible=False)
        if self.method.needs.reference:
            fix_reference_logprobs(self.models, parts, self.control)
        return parts

    def _record(self, sequence: TokenSequence, aux: dict[str, np.ndarray]) -> None:
        """`logprobs` has a value for each target. `reward`, and any other, is one value."""
        rollout = sequence.rollout
        if "logprobs" in aux:
            logprobs = map(finite, aux.pop("logprobs")[sequence.reply_targets].tolist())
            rollout.logprobs = [logprob for logprob in logprobs if logprob is not None]
        if "reward" in aux:
            rollout.reward = finite(float(aux.pop("reward")))
        rollout.details |= {name: finite(float(value)) for name, value in aux.items()}
