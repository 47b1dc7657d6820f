"""Supervised fine-tuning."""

import math
from typing import Literal

from engine.core.records import Group, Metrics
from engine.methods import fields
from engine.methods.base import Needs, RowKind, WeightedMethod
from engine.methods.fields import LossScale
from engine.methods.metrics import token_mean

# exp() of more overflows.
_LARGEST_NLL = 700.0


class Sft(WeightedMethod):
    needs = Needs(RowKind.RESPONSES)
    learner = "engine.learners.sft:SftLearner"
    learning_rates = (3e-4, 1e-5)
    curves = ("loss", "held_out_loss", "length", "grad_norm")

    name: Literal["sft"]
    loss_scale: LossScale = fields.loss_scale("default")

    def metrics(self, groups: list[Group]) -> Metrics:
        nll = token_mean(groups, "nll")
        return {"perplexity": None if nll is None else math.exp(min(nll, _LARGEST_NLL))}
