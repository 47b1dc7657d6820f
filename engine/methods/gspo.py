"""GSPO (Zheng et al. 2025)."""

from typing import Literal

from engine.methods.group import GroupMethod


class Gspo(GroupMethod):
    objective = "engine.objectives.group:gspo_loss"

    name: Literal["gspo"]
