"""Estimates a step's memory from the shapes of a network and the lengths of the rows."""

from dataclasses import dataclass
from typing import Any

from mlx import nn
from mlx.utils import tree_flatten

from engine.checking.outline import Outline
from engine.device import compute_dtype
from engine.settings import Settings

# For each trained number, in float32: a master, two moments, a gradient and its sum, and an update's new copies.
_BYTES_PER_TRAINED = 32
# What a backward pass holds for each token, as multiples of the linear layers' widths, and of the vocabulary.
_KEPT_PER_WIDTH, _KEPT_PER_LOGIT = 2.0, 4.0
_LANGUAGE = "language_model"


@dataclass(frozen=True)
class Load:
    """Of the largest backward pass."""

    prompt_tokens: int
    response_tokens: int
    image_patches: int = 0


def weight_bytes(outline: Outline, settings: Settings, trains: bool) -> float:
    packing = outline.config.get("quantization") or {}
    size = _float_bytes(outline.config, settings)
    if packing.get("bits") and (settings.lora.rank or not trains):
        size = packing["bits"] / 8 + 2 * size / packing.get("group_size", 64)
    return size * _count(outline.network)


def training_bytes(outline: Outline, settings: Settings, load: Load) -> dict[str, float]:
    network, lora = outline.network, settings.lora
    language = network.get(_LANGUAGE, network)
    of_language = _linear_shapes(*language.layers)
    others = [module for module in network.values() if isinstance(module, nn.Module) and module is not language]
    of_vision = _linear_shapes(*others) if lora.vision and language is not network else []
    if lora.rank:
        trained = lora.rank * sum(map(sum, of_language * lora.language + of_vision))
    else:
        trained = _count(language) * lora.language + sum(map(_count, others)) * bool(of_vision)
    widths = (load.prompt_tokens + load.response_tokens) * sum(map(sum, of_language))
    widths += load.image_patches * sum(map(sum, of_vision))
    return {
        "weights": weight_bytes(outline, settings, trains=True),
        "optimiser": _BYTES_PER_TRAINED * trained,
        "activations": _KEPT_PER_WIDTH * widths * _float_bytes(outline.config, settings),
        "logits": _KEPT_PER_LOGIT * load.response_tokens * len(outline.chat.vocabulary()) * 4,
    }


def _count(module: nn.Module) -> int:
    return sum(array.size for array in dict(tree_flatten(module.parameters())).values())


def _linear_shapes(*modules: nn.Module) -> list[tuple[int, ...]]:
    return [each.weight.shape for module in modules for each in module.modules() if isinstance(each, nn.Linear)]


def _float_bytes(config: dict[str, Any], settings: Settings) -> float:
    dtype = compute_dtype(settings.model.dtype)
    return dtype.size if dtype else 4 if "float32" in (config.get("dtype"), config.get("torch_dtype")) else 2
