"""The family of methods that compare a group of sampled completions."""

from statistics import fmean
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from engine.core.declaration import setting
from engine.core.records import Group, Metrics
from engine.methods import fields
from engine.methods.advantages import group_advantages
from engine.methods.base import RewardedMethod
from engine.methods.metrics import SAMPLE_CURVES


def _scaling_from_flag(value: Any) -> Any:
    """TRL also accepts true and false here."""
    return ("group" if value else "none") if isinstance(value, bool) else value


Scaling = Annotated[Literal["group", "trl", "none"], BeforeValidator(_scaling_from_flag)]


def kl_weight(default: float) -> Any:
    return setting(
        default, "KL weight", "KL 系数", "Weight of the KL penalty toward the starting policy.", (0, 5), ge=0
    )


def epsilon_high(default: float | None) -> Any:
    return setting(
        default,
        "Upper clip",
        "裁剪上限",
        "Ratios are clipped above 1 + this. Unset, it follows `epsilon`.",
        ge=0,
    )


def scale_rewards(default: str) -> Any:
    return setting(
        default,
        "Advantage scaling",
        "优势缩放",
        "Divide by the group's population deviation (`group`), its sample deviation (`trl`), or not at all.",
    )


class GroupMethod(RewardedMethod):
    family = "group"
    learner = "engine.learners.groups:GroupLearner"
    curves = ("reward", "evaluation", "loss", *SAMPLE_CURVES, "tied_fraction")

    temperature: float = fields.temperature(1.0)
    num_generations: int = fields.generations(8, least=2)
    max_completion_length: int = fields.completion_limit(256)
    beta: float = kl_weight(0.0)
    num_iterations: int = setting(1, "Iterations", "迭代次数", "Updates made on each sampled batch.", ge=1)
    epsilon: float = setting(0.2, "Lower clip", "裁剪下限", "Ratios are clipped below 1 − this.", ge=0, le=1)
    epsilon_high: float | None = epsilon_high(None)
    scale_rewards: Scaling = scale_rewards("group")
    use_bias_correction_kl: bool = setting(
        False, "Correct KL bias", "KL 偏差校正", "Multiply each token's KL by its ratio."
    )
    track_kl: bool = setting(
        False, "Track KL", "记录 KL", "Measure KL even when `beta` is 0, for one more forward pass."
    )

    def advantages(self, totals: list[float | None]) -> list[float]:
        return group_advantages(totals, self.scale_rewards)

    def metrics(self, groups: list[Group]) -> Metrics:
        tied = fmean(not any(rollout.advantage for rollout in group.rollouts) for group in groups)
        return {"tied_fraction": tied} | super().metrics(groups)
