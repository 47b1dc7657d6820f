"""A model without its weights: its chat template, and a network whose arrays are never computed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx import nn

from engine.core.control import Control
from engine.host.internals import text_model_classes
from engine.models.load import choose_backend, read_config
from engine.models.text.backend import TextBackend
from engine.models.text.loading import unloadable
from engine.settings import Settings
from engine.tokens.chat import Chat


@dataclass(frozen=True)
class Outline:
    network: nn.Module
    config: dict[str, Any]
    chat: Chat
    folder: Path
    backend: type[TextBackend]


def outline_of(settings: Settings, with_images: bool, control: Control, trains: bool = True) -> Outline:
    backend, folder = choose_backend(settings, control, with_images, trains, with_weights=False)
    config, sees = read_config(folder, settings), backend is not TextBackend
    trusts = settings.model.trust_remote_code
    try:
        network = _vision_network(folder, trusts) if sees else _text_network(folder, config, trusts)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ImportError) as error:
        raise unloadable(backend.library, settings.model, error) from error
    if not sees:
        return Outline(network, config, Chat(folder, config, settings), folder, backend)
    from engine.models.vision.chat import VisionChat

    return Outline(network, config, VisionChat(folder, network.config, settings), folder, backend)


def _text_network(folder: Path, config: dict[str, Any], trusts: bool) -> nn.Module:
    if config.get("model_file"):  # mlx-lm imports a model's own code only while it loads the weights.
        from mlx_vlm.utils import get_model_and_args

        module, _ = get_model_and_args(config, model_path=folder, trust_remote_code=trusts)
        model_class, arguments = module.Model, module.ModelArgs
    else:
        model_class, arguments = text_model_classes(config)
    network: nn.Module = model_class(arguments.from_dict(config))
    return network


def _vision_network(folder: Path, trusts: bool) -> nn.Module:
    from mlx_vlm.utils import get_model_and_args, load_config, update_module_configs

    config = load_config(folder)
    module, _ = get_model_and_args(config, model_path=folder, trust_remote_code=trusts)
    config = {"text_config": config.get("llm_config", {}), "vision_config": {}, "audio_config": {}} | config
    parts = ["text", "vision", "perceiver", "projector", "audio"]
    network: nn.Module = module.Model(
        update_module_configs(module.ModelConfig.from_dict(config), module, config, parts)
    )
    return network
