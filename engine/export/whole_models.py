"""Turns a trained network into a model folder: adapters added in, rounded to a precision, and written."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten, tree_map_with_path, tree_unflatten
from mlx_lm.utils import dequantize_model, make_shards, save_config

from engine.core.text_files import read_text
from engine.models.policy import Policy, Weights, is_head
from engine.models.weights.precision import FLOAT_TYPES, cloned, float_type, in_float32
from engine.models.weights.quantising import quantise

Config = dict[str, Any]
_DTYPE_KEYS = ("dtype", "torch_dtype")


def fused(network: nn.Module) -> nn.Module:
    """A lazy float32 copy with no adapter and nothing packed. In a narrower type, the sum would lose the adapter."""
    network = in_float32(network)
    layers = [(name, module.fuse(dequantize=True)) for name, module in network.named_modules() if "lora_a" in module]
    if layers:
        network.update_modules(tree_unflatten(layers))
    unpacked: nn.Module = dequantize_model(network)
    return unpacked


def rounded(exact: nn.Module, precision: str, policy: Policy) -> tuple[nn.Module, Config]:
    """A lazy copy in `precision`, a float type or `N-bit`, with the config that describes it."""
    floats = precision if precision in FLOAT_TYPES else float_type(policy.network)
    network, config = (
        cloned(exact),
        _unpacked_config(policy.backend.config, floats) | dict.fromkeys(_DTYPE_KEYS, floats),
    )
    if precision not in FLOAT_TYPES:
        config = quantise(
            network, config, int(precision.removesuffix("-bit")), policy.backend.config.get("quantization") or {}
        )
    may_round = getattr(network, "cast_predicate", None) or (lambda _: True)

    def round_weight(name: str, weight: mx.array) -> mx.array:
        is_rounded = mx.issubdtype(weight.dtype, mx.floating) and may_round(name) and not is_head(name)
        return weight.astype(FLOAT_TYPES[floats]) if is_rounded else weight

    network.update(tree_map_with_path(round_weight, network.parameters()))
    return network, config


def model_weights(network: nn.Module) -> Weights:
    return {name: weight for name, weight in dict(tree_flatten(network.parameters())).items() if not is_head(name)}


def share_kept(base: Weights, exact: Weights, written: Weights, names: list[str]) -> float | None:
    """How far `written` has gone from `base` in the direction of `exact`, as a share of the way. None if that is 0.

    It takes the arrays out of the dictionaries as it goes, so that memory holds one layer's at a time.
    """
    along = whole = 0.0
    for name in names:
        start = base.pop(name)
        update, held = exact.pop(name) - start, written.pop(name) - start
        sums = [(update * held).sum(), update.square().sum()]
        mx.eval(sums)
        along, whole = along + float(sums[0]), whole + float(sums[1])
    return min(1.0, max(0.0, along / whole)) if whole else None


def write_weights(weights: Weights, folder: Path, in_one_file: bool, layout: str = "mlx") -> None:
    """It empties `weights`, so that memory holds one file's at a time."""
    shards = [dict(weights)] if in_one_file else make_shards(weights)
    weights.clear()
    names = [f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors" for number in range(len(shards))]
    places: dict[str, str] = {}
    for name in names if len(shards) > 1 else ["model.safetensors"]:
        places |= dict.fromkeys(shards[0], name)
        mx.save_safetensors(str(folder / name), shards.pop(0), metadata={"format": layout})
    # Without an index, mlx-vlm takes every safetensors file in the folder for a part of the model.
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def write_config(policy: Policy, config: Config, folder: Path) -> None:
    save_config(config, folder / "config.json", keep_vision_config=policy.backend.library == "mlx-vlm")


def write_base_config(policy: Policy, floats: str, folder: Path) -> None:
    """As the base has it, with no part left out."""
    config = json.loads(read_text(policy.backend.folder / "config.json"))
    (folder / "config.json").write_text(
        json.dumps(_unpacked_config(config, floats) | {"dtype": floats}, indent=2) + "\n"
    )


def _unpacked_config(config: Config, floats: str) -> Config:
    """A vision model's config names a type for each of its parts."""
    return {
        key: _unpacked_config(value, floats) if isinstance(value, dict) else floats if key in _DTYPE_KEYS else value
        for key, value in config.items()
        if not str(key).startswith("quantization")
    }
