"""Packs a network's weights into a few bits each."""

from typing import Any

from mlx import nn
from mlx_lm.utils import quantize_model

from engine.core.errors import InputError
from engine.host.quiet import silenced
from engine.methods.ppo import VALUE_HEAD
from engine.methods.reward import SCORE_HEAD
from engine.settings import ModelSettings

Config = dict[str, Any]


def quantise_as_it_loads(network: nn.Module, config: Config, settings: ModelSettings) -> Config:
    """Its config afterwards. The weights are still lazy, so memory never holds them all unpacked."""
    packed = (config.get("quantization") or {}).get("bits")
    if not settings.quantize or packed == settings.quantize:
        return config
    if packed:
        raise InputError(
            f"model.quantize: {settings.name} is already {packed}-bit. Unset it, or name the unquantised model."
        )
    config = quantise(network, config, settings.quantize, {})
    if not any("scales" in module for module in network.modules()):
        raise InputError(
            f"model.quantize: no layer of {settings.name} is as wide as a multiple of 64, so none can be packed."
        )
    return config


def quantise(network: nn.Module, config: Config, bits: int, of_base: Config) -> Config:
    """As mlx-lm and mlx-vlm convert a model: the language side alone, less what the model itself holds back."""
    own_rule = getattr(network, "quant_predicate", None) or (lambda *_: True)

    def packs(name: str, module: nn.Module) -> Any:
        is_language = "language_model" not in network or name.startswith("language_model.")
        return is_language and name not in (VALUE_HEAD, SCORE_HEAD) and own_rule(name, module)

    like_base = of_base if of_base.get("bits") == bits else {}
    with silenced():
        _, config = quantize_model(
            network, config, like_base.get("group_size"), bits, like_base.get("mode", "affine"), quant_predicate=packs
        )
    return config
