"""What the methods' settings have in common."""

from enum import StrEnum
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, field_validator

from engine.core.declaration import Table, setting

LOSS_BASES = ("default", "last_round", "all")
LOSS_MODIFIERS = ("ignore_empty_think", "hermes", "react")
# The name under which a reward model's score stands among the rewards.
REWARD_MODEL = "reward_model"


class RowKind(StrEnum):
    """What a method must find in each row of its data."""

    PROMPTS = "a prompt"
    RESPONSES = "a response to learn"
    PAIRS = "a chosen and a rejected response"
    LABELS = "a response with a true or false label"


def _check_loss_scale(written: str) -> str:
    parts = [part.strip() for part in written.split("+")]
    modifiers = parts[1:] if parts[0] in LOSS_BASES else parts
    if not set(modifiers) <= set(LOSS_MODIFIERS) or len(set(modifiers)) < len(modifiers):
        raise ValueError(
            f"write one of {', '.join(LOSS_BASES)}, then any of +{', +'.join(LOSS_MODIFIERS)}, not {written!r}"
        )
    return "+".join(parts)


LossScale = Annotated[str, AfterValidator(_check_loss_scale)]


def loss_scale(default: str) -> Any:
    return setting(
        default,
        "Token weights",
        "损失权重",
        "`default` (every reply), `last_round` or `all`, then any of `+ignore_empty_think`, `+hermes`, `+react`.",
    )


def temperature(default: float) -> Any:
    return setting(default, "Temperature", "温度", "Used both to sample and to score tokens.", gt=0)


def generations(default: int, least: int) -> Any:
    return setting(default, "Generations", "每组生成数", "Completions sampled per prompt.", ge=least)


def completion_limit(default: int) -> Any:
    return setting(default, "Completion limit", "最大生成长度", "Tokens after which a completion is cut.", ge=1)


def model_type(label: str, label_zh: str) -> Any:
    return setting(None, label, label_zh, "The architecture to load it as. Unset, the one that its config names.")


def ref_model() -> Any:
    return setting(None, "Reference model", "参考模型", "A hub id or folder. Unset, the starting policy.", min_length=1)


class Method(Table):
    # Without one there is no `[model]`, `[lora]`, `[data]` or `[curriculum]`.
    takes_model: ClassVar[bool] = True
    takes_rewards: ClassVar[bool] = False
    # Whether what it trains can answer a prompt.
    writes: ClassVar[bool] = True
    # The `[train]` settings that it reads, if not all, and where it has defaults of its own.
    train_keys: ClassVar[tuple[str, ...] | None] = None
    train_defaults: ClassVar[dict[str, Any]] = {}
    # The held-out figure by which a checkpoint is the best, and whether more of it is better (1) or worse (-1).
    best_metric: ClassVar[tuple[str, int]] = ("loss", -1)
    # The name of its export, where that is a single file.
    export_file: ClassVar[str | None] = None
    needs: ClassVar[RowKind]
    takes_images: ClassVar[bool] = True
    # A scalar head that trains with the model, by the name that it has in checkpoints and exports.
    head: ClassVar[str | None] = None

    name: str = setting(..., "Method", "方法", "What the model is trained on, and with which loss.")

    @property
    def subject(self) -> str:
        """What it trains on, if it has no model."""
        return ""

    @classmethod
    def shares_checkpoints_with(cls, other: type["Method"]) -> bool:
        return cls is other or (cls.takes_model and other.takes_model)


class WeightedMethod(Method):
    loss_scale: LossScale = loss_scale("last_round")

    @property
    def loss_base(self) -> str:
        """Modifiers alone keep the method's own."""
        first = self.loss_scale.partition("+")[0]
        return first if first in LOSS_BASES else str(type(self).model_fields["loss_scale"].default)

    @property
    def loss_modifiers(self) -> list[str]:
        return [part for part in self.loss_scale.split("+") if part in LOSS_MODIFIERS]


class RewardedMethod(WeightedMethod):
    """It samples completions, and learns from their rewards."""

    needs = RowKind.PROMPTS
    takes_rewards = True
    best_metric = ("reward", 1)

    temperature: float
    num_generations: int
    max_completion_length: int
    reward_model: str | None = setting(
        None,
        "Reward model",
        "奖励模型",
        "A hub id or folder with a scalar `score` head, or an export of the `reward` method.",
        min_length=1,
    )
    reward_model_type: str | None = model_type("Reward model type", "奖励模型类型")
    reward_model_weight: float = setting(1.0, "Reward model weight", "奖励模型权重", "Multiplies the model's score.")

    @field_validator("loss_scale")
    @classmethod
    def _check_only_samples_train(cls, written: str) -> str:
        if written.partition("+")[0] == "all":
            raise ValueError("only sampled tokens have a reward, so `all` has no meaning here. Use last_round")
        return written
