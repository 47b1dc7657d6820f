"""Simple preference optimisation (Meng et al. 2024)."""

from typing import Literal

from engine.core.declaration import setting
from engine.methods import fields
from engine.methods.pairs import PairMethod


class Simpo(PairMethod):
    objective = "engine.objectives.pairs:simpo_loss"

    name: Literal["simpo"]
    beta: float = fields.preference_beta(2.0)
    simpo_gamma: float = setting(
        1.0, "Target margin", "目标间隔", "The margin that a pair is pushed past.", (0, 2), ge=0
    )
    cpo_alpha: float = fields.cpo_alpha()
