"""What the methods that learn from a chosen and a rejected response have in common."""

from engine.core.records import Group, Metrics
from engine.methods import fields
from engine.methods.base import Needs, RowKind, WeightedMethod
from engine.methods.metrics import PREFERENCE_CURVES, preference_metrics


def pair_role(index: int) -> Metrics:
    return {"role": ("chosen", "rejected")[index]}


class PairMethod(WeightedMethod):
    needs = Needs(RowKind.PAIRS)
    learner = "engine.learners.pairs:PairLearner"
    curves = PREFERENCE_CURVES

    beta: float = fields.preference_beta(0.1)

    def response_details(self, index: int, is_desirable: bool) -> Metrics:
        return pair_role(index)

    def metrics(self, groups: list[Group]) -> Metrics:
        return preference_metrics(groups)
