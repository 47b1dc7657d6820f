"""GRPO (Shao et al. 2024)."""

from typing import Literal

from engine.methods.group import GroupMethod, kl_weight


class Grpo(GroupMethod):
    objective = "engine.objectives.group:grpo_loss"

    name: Literal["grpo"]
    beta: float = kl_weight(0.04)
