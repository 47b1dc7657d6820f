"""Loads an mlx-vlm model, and makes its language side, its vision side or both trainable."""

import copy
import re
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.utils import dequantize_model
from mlx_vlm.trainer.peft.utils import apply_lora_layers, get_peft_model
from mlx_vlm.utils import get_model_and_args, load_config, load_model, update_module_configs

from engine.core.errors import InputError
from engine.core.randomness import derive_seed
from engine.models.backend import Config, unloadable
from engine.models.weights.adapters import ADAPTER_WEIGHTS, apply_adapter, check_adapter_is_as_chosen, chosen_layers
from engine.models.weights.names import LANGUAGE, is_language
from engine.models.weights.peft import adapter_config
from engine.models.weights.precision import set_precision
from engine.settings import ModelSettings, Settings

_NEITHER_SIDE = re.compile("audio|sound|speech|talker|code2wav")


def build_network(config: Config, folder: Path | None = None, trust_remote_code: bool = False) -> nn.Module:
    config = load_config(folder) if folder else copy.deepcopy(config)
    module, _ = get_model_and_args(config, model_path=folder, trust_remote_code=trust_remote_code)
    config = {"text_config": config.get("llm_config", {}), "vision_config": {}, "audio_config": {}} | config
    parts = ["text", "vision", "perceiver", "projector", "audio"]
    arguments = update_module_configs(module.ModelConfig.from_dict(config), module, config, parts)
    network: nn.Module = module.Model(arguments)
    return network


def load_network(folder: Path, settings: ModelSettings) -> tuple[nn.Module, Config]:
    try:
        network = load_model(folder, lazy=True, trust_remote_code=settings.trust_remote_code)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, AttributeError, ImportError) as error:
        raise unloadable("mlx-vlm", settings, error) from error
    if not isinstance(network.get(LANGUAGE), nn.Module) or not hasattr(network, "get_input_embeddings"):
        raise InputError(f"model.name: {settings.name} is not a model that reads images and writes text.")
    if settings.type not in (None, (config := load_config(folder)).get("model_type")):
        raise InputError(f"model.type: mlx-vlm loads {settings.name} only as its config's own type. Unset it.")
    return network, set_precision(network, config, settings)


def make_trainable(network: nn.Module, settings: Settings) -> Config:
    lora, fine_tune_type = settings.lora, start_from_adapter(network, settings).get("fine_tune_type")
    if lora.rank:
        config = _add_adapters(network, settings, fine_tune_type or "lora")
    else:
        config = {"fine_tune_type": "full"}
        dequantize_model(network)  # Packed integers have no gradient.
    network.freeze()
    for name, module in network.named_modules():
        if not lora.rank and _trains(name, settings):
            module.unfreeze(recurse=False)
        elif "lora_a" in module and _trains(name, settings):
            module.unfreeze(recurse=False, keys=list(ADAPTER_WEIGHTS))
    return config


def _trains(name: str, settings: Settings) -> bool:
    if is_language(name):
        return settings.lora.language
    return settings.lora.vision and not _NEITHER_SIDE.search(name.partition(".")[0])


def _add_adapters(network: nn.Module, settings: Settings, fine_tune_type: str) -> Config:
    """To each side that trains and has none yet. Returns the config that rebuilds them all."""
    lora, modules = settings.lora, dict(network.named_modules())
    adapted_sides = {is_language(name) for name, module in modules.items() if "lora_a" in module}
    # An output head and embeddings are left out, as they are for text models.
    chosen = chosen_layers(network, lora)
    fresh = sorted(
        name
        for name, module in modules.items()
        if isinstance(module, nn.Linear | nn.QuantizedLinear)
        and _trains(name, settings)
        and is_language(name) not in adapted_sides
        and name in chosen
    )
    if fresh:
        mx.random.seed(derive_seed(settings.seed, "lora"))
        is_dora = fine_tune_type == "dora"
        get_peft_model(network, fresh, lora.rank, lora.alpha, dropout=0.0, verbose=False, use_dora=is_dora)
    if settings.model.adapter:
        check_adapter_is_as_chosen(network, lora)
    keys = sorted(name for name, module in network.named_modules() if "lora_a" in module)
    if lora.vision and all(map(is_language, keys)):
        raise InputError(f"lora.vision: {settings.model.name} has no vision layer to adapt. Set it to false.")
    return adapter_config(lora, -1, keys, fine_tune_type)


def start_from_adapter(network: nn.Module, settings: Settings) -> Config:
    return apply_adapter(network, settings, _apply_whole_adapter, has_full_names=True)


def _apply_whole_adapter(network: nn.Module, folder: str) -> None:
    """mlx-vlm passes over weights that match nothing, without a word."""
    apply_lora_layers(network, folder)
    stored = mx.load(f"{folder}/adapters.safetensors")
    if unmatched := sorted(set(map(str, stored)) - set(dict(tree_flatten(network.parameters())))):
        raise InputError(f"model.adapter: {folder} does not fit this model, which has no {unmatched[0]}.")
