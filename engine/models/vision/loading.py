"""Loads an mlx-vlm model, and makes its language side, its vision side or both trainable."""

import re
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.utils import dequantize_model
from mlx_vlm.trainer.peft.utils import apply_lora_layers, get_peft_model
from mlx_vlm.utils import load_config, load_model

from engine.core.errors import InputError
from engine.core.randomness import derive_seed
from engine.host.device import compute_dtype
from engine.models.memory.costs import LANGUAGE
from engine.models.text.loading import ADAPTER_WEIGHTS, check_adapter_shape, unloadable
from engine.models.weights.adapters import check_adapter_is_as_chosen, chosen_layers
from engine.models.weights.peft import in_mlx_layout
from engine.models.weights.quantising import quantise_as_it_loads
from engine.settings import ModelSettings, Settings
from engine.settings.loading import read_adapter_config

_NEITHER_SIDE = re.compile("audio|sound|speech|talker|code2wav")


def load_network(folder: Path, settings: ModelSettings) -> tuple[nn.Module, dict[str, Any]]:
    """The model as mlx-vlm loads it, in the precision this device computes in."""
    try:
        network = load_model(folder, lazy=True, trust_remote_code=settings.trust_remote_code)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, AttributeError, ImportError) as error:
        raise unloadable("mlx-vlm", settings, error) from error
    if not isinstance(network.get(LANGUAGE), nn.Module) or not hasattr(network, "get_input_embeddings"):
        raise InputError(f"model.name: {settings.name} is not a model that reads images and writes text.")
    if settings.type not in (None, (config := load_config(folder)).get("model_type")):
        raise InputError(f"model.type: mlx-vlm loads {settings.name} only as its config's own type. Unset it.")
    config = quantise_as_it_loads(network, config, settings)
    if dtype := compute_dtype(settings.dtype):
        network.set_dtype(dtype)
    return network, config


def make_trainable(network: nn.Module, settings: Settings) -> dict[str, Any]:
    lora, fine_tune_type = settings.lora, start_from_adapter(network, settings).get("fine_tune_type")
    if lora.rank:
        adapter_config = _add_adapters(network, settings, fine_tune_type or "lora")
    else:
        adapter_config = {"fine_tune_type": "full"}
        dequantize_model(network)  # Packed integers have no gradient.
    network.freeze()
    for name, module in network.named_modules():
        if not lora.rank and _trains(name, settings):
            module.unfreeze(recurse=False)
        elif "lora_a" in module and _trains(name, settings):
            module.unfreeze(recurse=False, keys=list(ADAPTER_WEIGHTS))
    return adapter_config


def _is_language(name: str) -> bool:
    return name.partition(".")[0] == LANGUAGE


def _trains(name: str, settings: Settings) -> bool:
    if _is_language(name):
        return settings.lora.language
    return settings.lora.vision and not _NEITHER_SIDE.search(name.partition(".")[0])


def _add_adapters(network: nn.Module, settings: Settings, fine_tune_type: str) -> dict[str, Any]:
    """To each side that trains and has none yet. Returns the config that rebuilds them all."""
    lora, modules = settings.lora, dict(network.named_modules())
    adapted_sides = {_is_language(name) for name, module in modules.items() if "lora_a" in module}
    # An output head and embeddings are left out, as they are for text models.
    chosen = chosen_layers(network, lora)
    fresh = sorted(
        name
        for name, module in modules.items()
        if isinstance(module, nn.Linear | nn.QuantizedLinear)
        and _trains(name, settings)
        and _is_language(name) not in adapted_sides
        and name in chosen
    )
    if fresh:
        mx.random.seed(derive_seed(settings.seed, "lora"))
        is_dora = fine_tune_type == "dora"
        get_peft_model(network, fresh, lora.rank, lora.alpha, dropout=0.0, verbose=False, use_dora=is_dora)
    if settings.model.adapter:
        check_adapter_is_as_chosen(network, lora)
    keys = sorted(name for name, module in network.named_modules() if "lora_a" in module)
    if lora.vision and all(map(_is_language, keys)):
        raise InputError(f"lora.vision: {settings.model.name} has no vision layer to adapt. Set it to false.")
    parameters = {"rank": lora.rank, "scale": lora.alpha / lora.rank, "dropout": 0.0, "keys": keys}
    return {"fine_tune_type": fine_tune_type, "num_layers": -1, "lora_parameters": parameters}


def start_from_adapter(network: nn.Module, settings: Settings) -> dict[str, Any]:
    if not settings.model.adapter:
        return {}
    config = read_adapter_config(folder := Path(settings.model.adapter))
    check_adapter_shape(config, folder, settings.lora)
    try:
        with in_mlx_layout(folder, config, network, settings, has_full_names=True) as (converted, config):
            apply_lora_layers(network, converted)
            stored = mx.load(str(converted / "adapters.safetensors"))
    except (OSError, ValueError, RuntimeError, AttributeError, KeyError, IndexError) as error:
        raise InputError(f"model.adapter: {folder} does not fit this model: {error!s:.400}") from error
    # mlx-vlm passes over weights that match nothing, without a word.
    if unmatched := sorted(set(map(str, stored)) - set(dict(tree_flatten(network.parameters())))):
        raise InputError(f"model.adapter: {folder} does not fit this model, which has no {unmatched[0]}.")
    return config
