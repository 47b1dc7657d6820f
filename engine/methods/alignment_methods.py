"""The `[method]` table of the methods that learn from demonstrations, preferences, labels, a teacher or a critic."""

from typing import Any, Literal

from engine.core.declaration import setting
from engine.methods.base import (
    LossScale,
    Method,
    RewardedMethod,
    RowKind,
    WeightedMethod,
    completion_limit,
    generations,
    loss_scale,
    model_type,
    ref_model,
    temperature,
)


def _beta(default: float) -> Any:
    return setting(default, "Beta", "Beta 系数", "Scales the implicit reward, or the preference's share.", (0, 5), ge=0)


def _cpo_alpha() -> Any:
    return setting(1.0, "NLL weight", "NLL 权重", "Weight of the chosen responses' NLL.", (0, 1), ge=0)


def _ref_model_type() -> Any:
    return model_type("Reference type", "参考模型类型")


class Sft(WeightedMethod):
    needs = RowKind.RESPONSES

    name: Literal["sft"]
    loss_scale: LossScale = loss_scale("default")


class PairMethod(WeightedMethod):
    needs = RowKind.PAIRS

    beta: float = _beta(0.1)


class Dpo(PairMethod):
    name: Literal["dpo"]
    rpo_alpha: float | None = setting(
        None, "RPO alpha", "RPO 权重", "Weight of the chosen responses' NLL. Unset, there is none.", (0, 2), ge=0
    )
    ref_model: str | None = ref_model()
    ref_model_type: str | None = _ref_model_type()


class Cpo(PairMethod):
    name: Literal["cpo"]
    cpo_alpha: float = _cpo_alpha()


class Simpo(PairMethod):
    name: Literal["simpo"]
    beta: float = _beta(2.0)
    simpo_gamma: float = setting(
        1.0, "Target margin", "目标间隔", "The margin that a pair is pushed past.", (0, 2), ge=0
    )
    cpo_alpha: float = _cpo_alpha()


class Orpo(PairMethod):
    name: Literal["orpo"]


class Kto(WeightedMethod):
    needs = RowKind.LABELS

    name: Literal["kto"]
    beta: float = _beta(0.1)
    desirable_weight: float = setting(
        1.0, "Desirable weight", "正例权重", "Weight of the rows labelled true.", (0, 2), ge=0
    )
    undesirable_weight: float = setting(
        1.0, "Undesirable weight", "负例权重", "Weight of the rows labelled false.", (0, 2), ge=0
    )
    ref_model: str | None = ref_model()
    ref_model_type: str | None = _ref_model_type()


class Gkd(WeightedMethod):
    needs = RowKind.PROMPTS
    takes_images = False

    name: Literal["gkd"]
    teacher_model: str = setting(
        ..., "Teacher", "教师模型", "A hub id or folder, with the student's vocabulary.", min_length=1
    )
    teacher_model_type: str | None = model_type("Teacher type", "教师模型类型")
    beta: float = setting(
        0.5, "Beta", "Beta 系数", "0 is KL(teacher ‖ student), and 1 is KL(student ‖ teacher).", ge=0, le=1
    )
    lmbda: float = setting(
        0.5, "Own samples", "自采样比例", "The chance that a step trains on the student's samples.", ge=0, le=1
    )
    temperature: float = temperature(0.9)
    max_completion_length: int = completion_limit(512)


class Ppo(RewardedMethod):
    takes_images = False
    head = "value_head"

    name: Literal["ppo"]
    temperature: float = temperature(0.9)
    num_generations: int = generations(1, least=1)
    max_completion_length: int = completion_limit(512)
    ref_model: str | None = ref_model()
    ref_model_type: str | None = _ref_model_type()
    num_ppo_epochs: int = setting(4, "Epochs", "PPO 轮数", "Updates made on each sampled batch.", ge=1)
    kl_coef: float = setting(0.05, "KL weight", "KL 系数", "Weight of each token's KL penalty in its reward.", ge=0)
    cliprange: float = setting(0.2, "Ratio clip", "比率裁剪", "Ratios are clipped to 1 ± this.", ge=0, le=1)
    cliprange_value: float = setting(0.2, "Value clip", "价值裁剪", "Values are clipped to the old ones ± this.", ge=0)
    vf_coef: float = setting(0.1, "Value weight", "价值损失权重", "Weight of the value loss.", ge=0)
    gamma: float = setting(1.0, "Discount", "折扣因子", "Per token.", ge=0, le=1)
    lam: float = setting(0.95, "GAE lambda", "GAE 系数", "0 trusts the value head, and 1 the rewards.", ge=0, le=1)


class Reward(Method):
    needs = RowKind.PAIRS
    takes_images = False
    writes = False
    head = "score_head"

    name: Literal["reward"]
