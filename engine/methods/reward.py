"""Reward modelling: a scalar head learns to score a pair's chosen conversation above its rejected one."""

from typing import Literal

from engine.core.records import Group, Metrics
from engine.methods.base import Method, Needs, RowKind
from engine.methods.metrics import PREFERENCE_CURVES, preference_metrics
from engine.methods.pairs import pair_role

SCORE_HEAD = "score_head"


class Reward(Method):
    needs = Needs(RowKind.PAIRS, images=False, head=SCORE_HEAD)
    learner = "engine.learners.pairs:RankingLearner"
    writes = False
    curves = PREFERENCE_CURVES

    name: Literal["reward"]

    def response_details(self, index: int, is_desirable: bool) -> Metrics:
        return pair_role(index)

    def metrics(self, groups: list[Group]) -> Metrics:
        return preference_metrics(groups)
