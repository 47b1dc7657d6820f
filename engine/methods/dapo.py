"""DAPO (Yu et al. 2025)."""

from typing import Literal

from engine.methods.group import GroupMethod, epsilon_high


class Dapo(GroupMethod):
    objective = "engine.objectives.group:dapo_loss"

    name: Literal["dapo"]
    epsilon_high: float | None = epsilon_high(0.28)
