"""The family of methods that learn from a chosen and a rejected response."""

from typing import Literal

from engine.core.declaration import setting
from engine.core.records import Group, Metrics
from engine.methods import fields
from engine.methods.base import Method, Needs, RowKind, WeightedMethod
from engine.methods.metrics import PREFERENCE_CURVES, agreement, mean_of_known


class OnPairs(Method):
    """A method whose rows are pairs, whether it trains a policy or a reward model."""

    curves = PREFERENCE_CURVES

    def response_details(self, index: int, is_desirable: bool) -> Metrics:
        return {"role": ("chosen", "rejected")[index]}

    def metrics(self, groups: list[Group]) -> Metrics:
        """`accuracy` is the share whose chosen response has the higher reward."""
        margins = [group.rollouts[0].details["margin"] for group in groups]
        return {
            "accuracy": mean_of_known(map(agreement, margins)),
            "margin": mean_of_known(margins),
            "chosen_reward": mean_of_known(group.rollouts[0].reward for group in groups),
            "rejected_reward": mean_of_known(group.rollouts[1].reward for group in groups),
        }


class PairMethod(OnPairs, WeightedMethod):
    needs = Needs(RowKind.PAIRS)
    learner = "engine.learners.pairs:PairLearner"

    beta: float = fields.preference_beta(0.1)


class Dpo(PairMethod):
    """Direct preference optimisation (Rafailov et al. 2023)."""

    needs = Needs(RowKind.PAIRS, reference=True)
    objective = "engine.objectives.pairs:dpo_loss"

    name: Literal["dpo"]
    rpo_alpha: float | None = setting(
        None, "RPO alpha", "RPO 权重", "Weight of the chosen responses' NLL. Unset, there is none.", (0, 2), ge=0
    )
    ref_model: str | None = fields.ref_model()
    ref_model_type: str | None = fields.ref_model_type()


class Cpo(PairMethod):
    """Contrastive preference optimisation (Xu et al. 2024)."""

    objective = "engine.objectives.pairs:cpo_loss"

    name: Literal["cpo"]
    cpo_alpha: float = fields.cpo_alpha()


class Simpo(PairMethod):
    """Simple preference optimisation (Meng et al. 2024)."""

    objective = "engine.objectives.pairs:simpo_loss"

    name: Literal["simpo"]
    beta: float = fields.preference_beta(2.0)
    simpo_gamma: float = setting(
        1.0, "Target margin", "目标间隔", "The margin that a pair is pushed past.", (0, 2), ge=0
    )
    cpo_alpha: float = fields.cpo_alpha()


class Orpo(PairMethod):
    """Odds-ratio preference optimisation (Hong et al. 2024)."""

    objective = "engine.objectives.pairs:orpo_loss"

    name: Literal["orpo"]
