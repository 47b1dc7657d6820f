"""The `[method]` table of the methods that compare a group of sampled completions."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from engine.core.declaration import setting
from engine.methods.base import RewardedMethod, completion_limit, generations, temperature


def _scaling_from_flag(value: Any) -> Any:
    """TRL also accepts true and false here."""
    return ("group" if value else "none") if isinstance(value, bool) else value


Scaling = Annotated[Literal["group", "trl", "none"], BeforeValidator(_scaling_from_flag)]


def _beta(default: float) -> Any:
    return setting(
        default, "KL weight", "KL 系数", "Weight of the KL penalty toward the starting policy.", (0, 5), ge=0
    )


def _epsilon_high(default: float | None) -> Any:
    return setting(
        default,
        "Upper clip",
        "裁剪上限",
        "Ratios are clipped above 1 + this. Unset, it follows `epsilon`.",
        ge=0,
    )


def _scale_rewards(default: str) -> Any:
    return setting(
        default,
        "Advantage scaling",
        "优势缩放",
        "Divide by the group's population deviation (`group`), its sample deviation (`trl`), or not at all.",
    )


class GroupMethod(RewardedMethod):
    temperature: float = temperature(1.0)
    num_generations: int = generations(8, least=2)
    max_completion_length: int = completion_limit(256)
    beta: float = _beta(0.0)
    num_iterations: int = setting(1, "Iterations", "迭代次数", "Updates made on each sampled batch.", ge=1)
    epsilon: float = setting(0.2, "Lower clip", "裁剪下限", "Ratios are clipped below 1 − this.", ge=0, le=1)
    epsilon_high: float | None = _epsilon_high(None)
    scale_rewards: Scaling = _scale_rewards("group")
    use_bias_correction_kl: bool = setting(
        False, "Correct KL bias", "KL 偏差校正", "Multiply each token's KL by its ratio."
    )
    track_kl: bool = setting(
        False, "Track KL", "记录 KL", "Measure KL even when `beta` is 0, for one more forward pass."
    )


class Grpo(GroupMethod):
    name: Literal["grpo"]
    beta: float = _beta(0.04)


class Gspo(GroupMethod):
    name: Literal["gspo"]


class Dapo(GroupMethod):
    name: Literal["dapo"]
    epsilon_high: float | None = _epsilon_high(0.28)


class DrGrpo(GroupMethod):
    name: Literal["dr_grpo"]
    scale_rewards: Scaling = _scale_rewards("none")
