"""CISPO (MiniMax 2025). It caps each token's importance weight, so that no token loses its gradient to a clip."""

from typing import Literal

from engine.core.declaration import setting
from engine.methods.group import GroupMethod


class Cispo(GroupMethod):
    objective = "engine.objectives.group:cispo_loss"

    name: Literal["cispo"]
    epsilon: float = setting(0.2, "Lower clip", "裁剪下限", "Unused, as in TRL: CISPO has no lower clip.", ge=0, le=1)
    epsilon_high: float = setting(
        5.0, "Ratio cap", "比率上限", "The largest weight that a token's ratio can give it.", ge=1
    )
