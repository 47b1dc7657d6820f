"""Estimates a step's memory from the shapes of a network and the lengths of the rows."""

from dataclasses import dataclass
from typing import Any

from mlx import nn
from mlx.utils import tree_flatten

from engine.checking.outline import Outline
from engine.device import compute_dtype
from engine.models.budget import CHUNK_COPIES, LANGUAGE, Budget, Costs, linear_shapes, vision_side
from engine.settings import Settings

# For each trained number, in float32: a master, two moments, a gradient and its sum, and an update's new copies.
_BYTES_PER_TRAINED = 32
_KEPT_WITH_CHECKPOINTS = 0.25


@dataclass(frozen=True)
class Load:
    """Of the largest backward pass."""

    prompt_tokens: int
    response_tokens: int
    image_patches: int = 0
    # Of its longest sequence.
    length: int = 0


def weight_bytes(outline: Outline, settings: Settings, trains: bool) -> float:
    packing = outline.config.get("quantization") or {}
    size = _float_bytes(outline.config, settings)
    if packing.get("bits") and (settings.lora.rank or not trains):
        size = packing["bits"] / 8 + 2 * size / packing.get("group_size", 64)
    return size * _count(outline.network)


def budget_of(outline: Outline, settings: Settings) -> Budget:
    weights, size = weight_bytes(outline, settings, trains=True), _float_bytes(outline.config, settings)
    return Budget(Costs.of(outline.network, outline.config, weights, size, len(outline.chat.vocabulary())), settings)


def training_bytes(outline: Outline, settings: Settings, load: Load) -> dict[str, float]:
    network, lora, budget = outline.network, settings.lora, budget_of(outline, settings)
    language, others = network.get(LANGUAGE, network), vision_side(network) * lora.vision
    if lora.rank:
        trained = lora.rank * sum(map(sum, linear_shapes(*language.layers * lora.language, *others)))
    else:
        trained = _count(language) * lora.language + sum(map(_count, others))
    tokens = load.prompt_tokens + load.response_tokens
    size = tokens, load.length or tokens, load.image_patches
    kept = _KEPT_WITH_CHECKPOINTS if budget.needs_checkpointing(*size) else 1
    return {
        "weights": budget.costs.weights,
        "optimiser": _BYTES_PER_TRAINED * trained,
        "activations": kept * budget.pass_bytes(*size),
        "logits": CHUNK_COPIES * min(budget.chunk_tokens, load.response_tokens) * budget.costs.vocabulary * 4,
    }


def _count(module: nn.Module) -> int:
    return sum(array.size for array in dict(tree_flatten(module.parameters())).values())


def _float_bytes(config: dict[str, Any], settings: Settings) -> float:
    dtype = compute_dtype(settings.model.dtype)
    return dtype.size if dtype else 4 if "float32" in (config.get("dtype"), config.get("torch_dtype")) else 2
