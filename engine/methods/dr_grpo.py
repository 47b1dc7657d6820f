"""Dr. GRPO (Liu et al. 2025)."""

from typing import Literal

from engine.methods.group import GroupMethod, Scaling, scale_rewards


class DrGrpo(GroupMethod):
    objective = "engine.objectives.group:dr_grpo_loss"

    name: Literal["dr_grpo"]
    scale_rewards: Scaling = scale_rewards("none")
