"""The settings that several methods declare, each with a default of its own."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from engine.core.declaration import setting
from engine.core.errors import Message

LOSS_BASES = ("default", "response", "last_round", "all")
LOSS_MODIFIERS = ("ignore_empty_think", "hermes", "react")


def _check_loss_scale(written: str) -> str:
    parts = [part.strip() for part in written.split("+")]
    modifiers = parts[1:] if parts[0] in LOSS_BASES else parts
    if not set(modifiers) <= set(LOSS_MODIFIERS) or len(set(modifiers)) < len(modifiers):
        known = {"bases": ", ".join(LOSS_BASES), "modifiers": ", ".join(f"+{each}" for each in LOSS_MODIFIERS)}
        raise ValueError(
            Message("write one of {bases}, then any of {modifiers}, not {value}", **known, value=repr(written))
        )
    return "+".join(parts)


LossScale = Annotated[str, AfterValidator(_check_loss_scale)]
StopTexts = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=200)]] | None,
    BeforeValidator(lambda written: [written] if isinstance(written, str) else written),
]


def loss_scale(default: str, is_sampled: bool = False) -> Any:
    bases = (
        "`last_round`, which is the sampled reply"
        if is_sampled
        else "`default` (every reply), `response` (those after the prompt), `last_round` or `all`"
    )
    return setting(
        default, "Token weights", "损失权重", f"{bases}, then any of `+ignore_empty_think`, `+hermes`, `+react`."
    )


def temperature(default: float) -> Any:
    return setting(default, "Temperature", "温度", "Used both to sample and to score tokens.", (0.6, 1.2), gt=0)


def generations(default: int, least: int) -> Any:
    return setting(
        default, "Generations", "每组生成数", "Completions sampled per prompt.", (min(4, default), 16), ge=least
    )


def completion_limit(default: int) -> Any:
    return setting(
        default, "Completion limit", "最大生成长度", "Tokens after which a completion is cut.", (16, 2048), ge=1
    )


def model_type(label: str, label_zh: str) -> Any:
    return setting(None, label, label_zh, "The architecture to load it as. Unset, the one that its config names.")


def ref_model() -> Any:
    return setting(None, "Reference model", "参考模型", "A hub id or folder. Unset, the starting policy.", min_length=1)


def ref_model_type() -> Any:
    return model_type("Reference type", "参考模型类型")


def preference_beta(default: float) -> Any:
    return setting(default, "Beta", "Beta 系数", "Scales the implicit reward, or the preference's share.", (0, 5), ge=0)


def cpo_alpha() -> Any:
    return setting(1.0, "NLL weight", "NLL 权重", "Weight of the chosen responses' NLL.", (0, 1), ge=0)
