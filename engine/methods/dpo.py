"""Direct preference optimisation (Rafailov et al. 2023)."""

from typing import Literal

from engine.core.declaration import setting
from engine.methods import fields
from engine.methods.base import Needs, RowKind
from engine.methods.pairs import PairMethod


class Dpo(PairMethod):
    needs = Needs(RowKind.PAIRS, reference=True)
    objective = "engine.objectives.pairs:dpo_loss"

    name: Literal["dpo"]
    rpo_alpha: float | None = setting(
        None, "RPO alpha", "RPO 权重", "Weight of the chosen responses' NLL. Unset, there is none.", (0, 2), ge=0
    )
    ref_model: str | None = fields.ref_model()
    ref_model_type: str | None = fields.ref_model_type()
