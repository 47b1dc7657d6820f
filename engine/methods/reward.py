"""Reward modelling: a scalar head learns to score a pair's chosen conversation above its rejected one."""

from typing import Literal

from engine.methods.base import Needs, RowKind
from engine.methods.pairs import OnPairs

SCORE_HEAD = "score_head"


class Reward(OnPairs):
    needs = Needs(RowKind.PAIRS, images=False, head=SCORE_HEAD)
    learner = "engine.learners.pairs:RankingLearner"
    writes = takes_rewards = False

    name: Literal["reward"]
