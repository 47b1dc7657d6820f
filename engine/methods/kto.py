"""KTO (Ethayarajh et al. 2024). A pair counts as two labelled responses."""

from typing import Literal

from engine.core.declaration import setting
from engine.core.records import Group, Metrics
from engine.methods import fields
from engine.methods.base import Needs, RowKind, WeightedMethod
from engine.methods.metrics import PREFERENCE_CURVES, agreement, mean_of_known


class Kto(WeightedMethod):
    needs = Needs(RowKind.LABELS, reference=True)
    learner = "engine.learners.kto:KtoLearner"
    curves = (*PREFERENCE_CURVES, "z")

    name: Literal["kto"]
    beta: float = fields.preference_beta(0.1)
    desirable_weight: float = setting(
        1.0, "Desirable weight", "正例权重", "Weight of the rows labelled true.", (0, 2), ge=0
    )
    undesirable_weight: float = setting(
        1.0, "Undesirable weight", "负例权重", "Weight of the rows labelled false.", (0, 2), ge=0
    )
    ref_model: str | None = fields.ref_model()
    ref_model_type: str | None = fields.ref_model_type()

    def response_details(self, index: int, is_desirable: bool) -> Metrics:
        return {"label": is_desirable}

    def metrics(self, groups: list[Group]) -> Metrics:
        """`accuracy` is the share of responses whose implicit reward has its label's sign."""
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        desirable, undesirable = (
            mean_of_known(each.reward for each in rollouts if each.details["label"] is label) for label in (True, False)
        )
        signed = (each.reward and each.reward * (1 if each.details["label"] else -1) for each in rollouts)
        return {
            "accuracy": mean_of_known(map(agreement, signed)),
            "margin": None if desirable is None or undesirable is None else desirable - undesirable,
            "chosen_reward": desirable,
            "rejected_reward": undesirable,
            "z": mean_of_known(each.details["z"] for each in rollouts),
        }
