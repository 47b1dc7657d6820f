"""The number formats of a network, packed ones too, and lazy copies of it in others that leave the original alone."""

import copy
from statistics import mode
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.utils import quantize_model

from engine.core.errors import InputError
from engine.host.device import compute_dtype
from engine.host.quiet import silenced
from engine.methods.ppo import VALUE_HEAD
from engine.methods.reward import SCORE_HEAD
from engine.models.weights.names import LANGUAGE, Config, is_language, language_side
from engine.settings import ModelSettings

FLOAT_TYPES = {"float16": mx.float16, "bfloat16": mx.bfloat16, "float32": mx.float32}


def float_type(network: nn.Module) -> str:
    """The type that it computes in. Adapters and heads are float32 in any network, so a narrower type decides."""
    dtypes = {weight.dtype for weight in dict(tree_flatten(network.parameters())).values()}
    return next((name for name, dtype in FLOAT_TYPES.items() if dtype in dtypes), "float32")


def precision_name(network: nn.Module) -> str:
    """Such as `bfloat16`, or `4-bit, float16` where its layers are packed."""
    bits = [module.bits for module in network.modules() if "scales" in module]
    return f"{mode(bits)}-bit, {float_type(network)}" if bits else float_type(network)


def cloned(network: nn.Module) -> nn.Module:
    """New modules around the same arrays."""

    def clone(part: Any) -> Any:
        if isinstance(part, nn.Module):
            module = copy.copy(part)
            dict.update(module, {name: clone(child) for name, child in part.items()})
            return module
        if type(part) is dict:
            return {name: clone(child) for name, child in part.items()}
        return [clone(child) for child in part] if type(part) is list else part

    module: nn.Module = clone(network)
    return module


def in_float32(network: nn.Module) -> nn.Module:
    """A copy with every weight in float32. Once evaluated and kept, it takes twice a half-precision model's memory."""
    widened = cloned(network)
    widened.set_dtype(mx.float32)
    return widened


def computing_in_float32(network: nn.Module) -> nn.Module:
    """A copy whose results hold no half-precision rounding, so that a check can tell a small fault from none.

    The language model's matrices stay narrow. Each is widened by the product that uses it, and only for that long.
    """
    widened = in_float32(network)
    originals = dict(language_side(network).named_modules())
    for name, module in language_side(widened).named_modules():
        if "Linear" in type(module).__name__ and "weight" in module:
            module.weight = originals[name].weight
    return widened


def set_precision(network: nn.Module, config: Config, settings: ModelSettings) -> Config:
    """As it loads, and gives its config afterwards. The weights are lazy, so memory never holds them all unpacked."""
    config = _quantised_as_chosen(network, config, settings)
    if dtype := compute_dtype(settings.dtype):
        network.set_dtype(dtype)
    return config


def _quantised_as_chosen(network: nn.Module, config: Config, settings: ModelSettings) -> Config:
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
        is_of_language = LANGUAGE not in network or is_language(name)
        return is_of_language and name not in (VALUE_HEAD, SCORE_HEAD) and own_rule(name, module)

    like_base = of_base if of_base.get("bits") == bits else {}
    with silenced():
        _, config = quantize_model(
            network, config, like_base.get("group_size"), bits, like_base.get("mode", "affine"), quant_predicate=packs
        )
    return config
