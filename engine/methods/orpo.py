"""Odds-ratio preference optimisation (Hong et al. 2024)."""

from typing import Literal

from engine.methods.pairs import PairMethod


class Orpo(PairMethod):
    objective = "engine.objectives.pairs:orpo_loss"

    name: Literal["orpo"]
