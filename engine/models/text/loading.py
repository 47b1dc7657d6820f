"""Loads a model and makes the right part of it trainable."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS, dequantize_model, load_model

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.randomness import derive_seed
from engine.host.device import compute_dtype
from engine.host.hub import download_model
from engine.models.weights.adapters import check_adapter_is_as_chosen, chosen_layers
from engine.models.weights.peft import in_mlx_layout, is_peft, peft_weights_file
from engine.models.weights.quantising import quantise_as_it_loads
from engine.settings import LoraSettings, ModelSettings, Settings
from engine.settings.loading import adapter_shape, read_adapter_config

VISION_FILES = [*DEFAULT_ALLOW_PATTERNS, "*.safetensors", "*.model"]
ADAPTER_WEIGHTS = ("lora_a", "lora_b", "m")


def model_folder(settings: Settings, control: Control, with_weights: bool = True, for_vision: bool = False) -> Path:
    """A text model does without the files that mlx-vlm reads, which may hold its weights a second time."""
    name, wanted = settings.model.name, VISION_FILES if for_vision else DEFAULT_ALLOW_PATTERNS
    if settings.model.revision and Path(name).is_absolute():
        raise InputError(f"model.revision: {name} is not on the hub, so it has no revisions. Unset it.")
    patterns = [pattern for pattern in wanted if with_weights or not pattern.endswith(".safetensors")]
    folder = (
        Path(name) if Path(name).is_absolute() else download_model(name, patterns, control, settings.model_revision)
    )
    if not (folder / "config.json").is_file():
        problem = "has no config.json" if folder.exists() else "does not exist"
        raise InputError(f"model.name: {name} {problem}. Give a hub id, or a folder that mlx-lm or mlx-vlm loads.")
    return folder


def load_network(
    folder: Path, settings: ModelSettings, classes: Callable[..., tuple[type[nn.Module], type]] | None = None
) -> tuple[nn.Module, dict[str, Any]]:
    """The model as mlx-lm loads it, in the precision this device computes in. `classes` may build another."""
    options: dict[str, Any] = {"get_model_classes": classes} if classes else {}
    options |= {"model_config": {"model_type": settings.type}} if settings.type else {}
    try:
        network, config = load_model(folder, lazy=True, trust_remote_code=settings.trust_remote_code, **options)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise unloadable("mlx-lm", settings, error) from error
    config = quantise_as_it_loads(network, config, settings)
    if dtype := compute_dtype(settings.dtype):
        network.set_dtype(dtype)
    return network, config


def unloadable(library: str, settings: ModelSettings, error: Exception) -> InputError:
    kind = f" with model.type = '{settings.type}'" if settings.type else ""
    return InputError(
        f"model.name: {library} cannot load {settings.name}{kind}: {error!s:.400}{remote_code_hint(error)}"
    )


def remote_code_hint(error: Exception) -> str:
    return " (the setting is model.trust_remote_code)" if "trust_remote_code" in str(error) else ""


def make_trainable(network: nn.Module, settings: Settings) -> dict[str, Any]:
    """Gives the config of its adapter."""
    lora = settings.lora
    if lora.vision:
        raise InputError(f"lora.vision: {settings.model.name} loads as a text model. Set it to false.")
    if lora.rank:
        network.freeze()
    adapter_config = start_from_adapter(network, settings)
    if not lora.rank:
        dequantize_model(network)  # Packed integers have no gradient.
    elif not settings.model.adapter:
        parameters: dict[str, Any] = {"rank": lora.rank, "scale": lora.alpha / lora.rank, "dropout": 0.0}
        chosen, blocks = set(map(id, chosen_layers(network, lora).values())), lora.layers or len(network.layers)
        if lora.target_modules:
            inner = (pair for block in network.layers for pair in block.named_modules())
            parameters["keys"] = sorted({name for name, module in inner if id(module) in chosen})
        mx.random.seed(derive_seed(settings.seed, "lora"))
        linear_to_lora_layers(network, blocks, parameters)
        return {"fine_tune_type": "lora", "num_layers": blocks, "lora_parameters": parameters}
    else:
        check_adapter_is_as_chosen(network, lora)
    return adapter_config or {"fine_tune_type": "full"}


def check_adapter_shape(config: dict[str, Any], folder: Path, lora: LoraSettings) -> None:
    for key, value in adapter_shape(config).items():
        if not math.isclose(getattr(lora, key), value):
            raise InputError(f"lora.{key}: the adapter in {folder} has {value:g}. Set it to that, or unset it.")
    if is_peft(config):
        peft_weights_file(folder)


def start_from_adapter(network: nn.Module, settings: Settings) -> dict[str, Any]:
    """Applies `model.adapter`, if there is one, and gives its config."""
    if not settings.model.adapter:
        return {}
    config = read_adapter_config(folder := Path(settings.model.adapter))
    check_adapter_shape(config, folder, settings.lora)
    try:
        with in_mlx_layout(folder, config, network, settings) as (converted, config):
            load_adapters(network, str(converted))
    except (OSError, ValueError, RuntimeError, AttributeError, KeyError) as error:
        raise InputError(f"model.adapter: {folder} does not fit this model: {error!s:.400}") from error
    return {key: config[key] for key in ("fine_tune_type", "num_layers", "lora_parameters") if key in config}


def disable_dropout(_: str, module: nn.Module) -> None:
    dropouts = {name: nn.Identity() for name, child in module.items() if isinstance(child, nn.Dropout)}
    for name, identity in dropouts.items():
        module[name] = identity
