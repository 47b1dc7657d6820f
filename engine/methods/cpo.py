"""Contrastive preference optimisation (Xu et al. 2024)."""

from typing import Literal

from engine.methods import fields
from engine.methods.pairs import PairMethod


class Cpo(PairMethod):
    objective = "engine.objectives.pairs:cpo_loss"

    name: Literal["cpo"]
    cpo_alpha: float = fields.cpo_alpha()
