"""The family of methods that compare a group of sampled completions."""

from collections.abc import Sequence
from statistics import fmean
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from engine.core.declaration import setting
from engine.core.records import Group, Metrics, Rollout
from engine.methods import fields
from engine.methods.advantages import batch_advantages, group_advantages, normalised_sums
from engine.methods.base import RewardedMethod
from engine.methods.metrics import SAMPLE_CURVES


def _scaling_from_flag(value: Any) -> Any:
    """TRL also accepts true and false here."""
    return ("group" if value else "none") if isinstance(value, bool) else value


Scaling = Annotated[Literal["group", "trl", "batch", "none"], BeforeValidator(_scaling_from_flag)]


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
        "Divide by the group's population (`group`) or sample deviation (`trl`), the step's (`batch`), or nothing.",
    )


class GroupMethod(RewardedMethod):
    family = "group"
    learner = "engine.learners.groups:GroupLearner"
    curves = ("reward", "evaluation", "loss", *SAMPLE_CURVES, "tied_fraction")

    temperature: float = fields.temperature(1.0)
    num_generations: int = fields.generations(8, least=2)
    max_completion_length: int = fields.completion_limit(256)
    beta: float = setting(
        0.0, "KL weight", "KL 系数", "Weight of the KL penalty toward the starting policy.", (0, 0.1), ge=0
    )
    num_iterations: int = setting(1, "Iterations", "迭代次数", "Updates made on each sampled batch.", ge=1)
    epsilon: float = setting(0.2, "Lower clip", "裁剪下限", "Ratios are clipped below 1 − this.", ge=0, le=1)
    epsilon_high: float | None = epsilon_high(None)
    scale_rewards: Scaling = scale_rewards("group")
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = setting(
        "sum_then_normalize",
        "Combining rewards",
        "奖励合并方式",
        "`normalize_then_sum` is GDPO: each reward is scaled within its group, and the sum over the step.",
    )
    mask_truncated_completions: bool = setting(
        False,
        "Mask cut completions",
        "屏蔽截断的生成",
        "Leave completions that were cut out of the loss. They still count in their group's mean.",
    )
    dynamic_sampling: bool = setting(
        False, "Dynamic sampling", "动态采样", "Sample more prompts, to take the place of groups that tie."
    )
    max_resample_times: int = setting(
        3,
        "Most resamples",
        "最多重采样次数",
        "The further batches that dynamic sampling may draw in one step.",
        ge=1,
        le=100,
    )
    use_bias_correction_kl: bool = setting(
        False, "Correct KL bias", "KL 偏差校正", "Multiply each token's KL by its ratio."
    )
    track_kl: bool = setting(
        False, "Track KL", "记录 KL", "Measure KL even when `beta` is 0, for one more forward pass."
    )

    def advantages(self, totals: list[float | None]) -> list[float]:
        if self.scale_rewards == "batch":
            return batch_advantages([totals])[0]
        return group_advantages(totals, self.scale_rewards)

    def step_advantages(self, groups: list[list[Rollout]], weights: dict[str, float]) -> list[Sequence[float | None]]:
        if self.multi_objective_aggregation == "normalize_then_sum":
            return [*batch_advantages([normalised_sums([each.rewards for each in group], weights) for group in groups])]
        if self.scale_rewards == "batch":
            return [*batch_advantages([[each.counted_reward for each in group] for group in groups])]
        return super().step_advantages(groups, weights)

    def trains_on(self, rollout: Rollout) -> bool:
        return not (self.mask_truncated_completions and rollout.finish == "length")

    @property
    def has_reference(self) -> bool:
        return bool(self.beta or self.track_kl)

    @property
    def most_rounds(self) -> int:
        return 1 + self.max_resample_times if self.dynamic_sampling else 1

    def metrics(self, groups: list[Group]) -> Metrics:
        tied = fmean(not any(rollout.advantage for rollout in group.rollouts) for group in groups)
        return {"tied_fraction": tied} | super().metrics(groups)


class Grpo(GroupMethod):
    """GRPO (Shao et al. 2024)."""

    objective = "engine.objectives.group:grpo_loss"

    name: Literal["grpo"]


class Gspo(GroupMethod):
    """GSPO (Zheng et al. 2025)."""

    objective = "engine.objectives.group:gspo_loss"

    name: Literal["gspo"]


class Dapo(GroupMethod):
    """DAPO (Yu et al. 2025)."""

    objective = "engine.objectives.group:dapo_loss"

    name: Literal["dapo"]
    epsilon_high: float | None = epsilon_high(0.28)


class DrGrpo(GroupMethod):
    """Dr. GRPO (Liu et al. 2025)."""

    objective = "engine.objectives.group:dr_grpo_loss"

    name: Literal["dr_grpo"]
    scale_rewards: Scaling = scale_rewards("none")


class Cispo(GroupMethod):
    """CISPO (MiniMax 2025). It caps each token's importance weight, so that none loses its gradient to a clip."""

    objective = "engine.objectives.group:cispo_loss"

    name: Literal["cispo"]
    epsilon: float = setting(0.2, "Lower clip", "裁剪下限", "Unused, as in TRL: CISPO has no lower clip.", ge=0, le=1)
    epsilon_high: float = setting(
        5.0, "Ratio cap", "比率上限", "The largest weight that a token's ratio can give it.", ge=1
    )
