"""Turns a trained network into a model folder: adapters added in, rounded to a precision, and written."""

import json
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten, tree_map_with_path, tree_unflatten
from mlx_lm.utils import dequantize_model, make_shards

from engine.core.text_files import read_text
from engine.models.policy import Policy, Weights, is_head
from engine.models.weights.names import Config, stored_names
from engine.models.weights.precision import FLOAT_TYPES, cloned, float_type, in_float32, quantise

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
    network, config = cloned(exact), _unpacked_config(policy.config, floats) | dict.fromkeys(_DTYPE_KEYS, floats)
    if precision not in FLOAT_TYPES:
        config = quantise(network, config, int(precision.removesuffix("-bit")), policy.config.get("quantization") or {})
    may_round = _may_round(network)

    def round_weight(name: str, weight: mx.array) -> mx.array:
        is_rounded = mx.issubdtype(weight.dtype, mx.floating) and may_round(name) and not is_head(name)
        return weight.astype(FLOAT_TYPES[floats]) if is_rounded else weight

    network.update(tree_map_with_path(round_weight, network.parameters()))
    return network, config


def _may_round(network: nn.Module) -> Callable[[str], bool]:
    return getattr(network, "cast_predicate", None) or (lambda _: True)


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


def write_base_config(policy: Policy, floats: str, folder: Path) -> None:
    """As the base has it, with no part left out."""
    config = _unpacked_config(json.loads(read_text(policy.folder / "config.json")), floats) | {"dtype": floats}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _unpacked_config(config: Config, floats: str) -> Config:
    """A vision model's config names a type for each of its parts."""
    return {
        key: _unpacked_config(value, floats) if isinstance(value, dict) else floats if key in _DTYPE_KEYS else value
        for key, value in config.items()
        if not str(key).startswith("quantization")
    }


def stored_weights(folder: Path) -> Weights | None:
    """Lazy. None if the checkpoint was converted for MLX, and so has MLX's own layout."""
    weights: Weights = {}
    for file in sorted(folder.glob("model*.safetensors")):
        arrays, metadata = mx.load(str(file), return_metadata=True)
        if metadata.get("format") == "mlx":  # type: ignore[union-attr]
            return None
        weights |= arrays  # type: ignore[arg-type]
    return weights or None


def in_base_layout(
    stored: Weights, base: Weights, trained: Weights, changed: list[str], policy: Policy, dtype: mx.Dtype
) -> Weights | None:
    """Trained weights under the names and shapes of the base's checkpoint, which transformers can load.

    mlx-lm and mlx-vlm rename a vision model's weights as they load, turn its convolutions round, and shift some norms.
    Only what training changed is added to the stored tensors, so none of that has to be undone. It is None if a weight
    that changed has no tensor of its own there, as where experts are stacked on loading.
    """
    model_type, may_round = policy.config["model_type"], _may_round(policy.network)
    keys = {name: next((key for key in stored_names(name, model_type) if key in stored), "") for name in base}
    weights = dict(stored)
    for name in changed:
        update, is_transposed = trained[name] - base[name], model_type == "gpt2" and ".c_" in name
        update = update.T if is_transposed else mx.moveaxis(update, -1, 1) if update.ndim > 2 else update
        if not keys[name] or update.shape != stored[keys[name]].shape:
            return None
        weights[keys[name]] = stored[keys[name]].astype(mx.float32) + update
    # A norm that is shifted as it loads is rounded in its stored type, so in another type it would load otherwise.
    vectors = [name for name in base.keys() - set(changed) if keys[name] and base[name].ndim == 1]
    kept = {keys[name] for name in vectors if not may_round(name) or not mx.array_equal(base[name], stored[keys[name]])}
    return {
        name: each.astype(dtype) if mx.issubdtype(each.dtype, mx.floating) and name not in kept else each
        for name, each in weights.items()
    }
