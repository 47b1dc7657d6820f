"""Decides from a model's config whether mlx-lm or mlx-vlm loads it."""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlx_lm.utils import MODEL_REMAPPING
from safetensors import safe_open

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice, Progress
from engine.core.text_files import read_text
from engine.host.blas import INSTALL_HINT
from engine.host.device import lacks_fast_blas, prepare_device
from engine.models.policy import Policy
from engine.models.text.backend import TextBackend
from engine.models.text.loading import model_folder
from engine.models.weights.peft import is_peft, peft_weights_file
from engine.settings import Settings
from engine.settings.loading import read_adapter_config

_VISION_KEY = re.compile("vision|visual|^im(g|age)_|^vit_")


def load_policy(settings: Settings, control: Control, with_images: bool = False, trains: bool = True) -> Policy:
    prepare_device()
    if trains and lacks_fast_blas():
        control.emit(Notice(f"Matrix products on this CPU are many times slower than need be. {INSTALL_HINT}"))
    backend, folder = choose_backend(settings, control, with_images, trains)
    control.emit(Progress("loading the model" if trains else f"loading {Path(settings.model.name).name}"))
    return Policy(backend(folder, settings, control, trains))


def choose_backend(
    settings: Settings, control: Control, with_images: bool, trains: bool, with_weights: bool = True
) -> tuple[type[TextBackend], Path]:
    """With the folder of the files that it reads."""
    folder = model_folder(settings, control, with_weights)
    if not needs_mlx_vlm(read_config(folder, settings), settings, with_images, trains):
        return TextBackend, folder
    from engine.models.vision.backend import VisionBackend  # Takes seconds, which text runs need not pay.

    return VisionBackend, model_folder(settings, control, with_weights, for_vision=True)


def needs_mlx_vlm(config: dict[str, Any], settings: Settings, with_images: bool, trains: bool) -> bool:
    """A vision model that will be shown no image loads without its tower, if mlx-lm has its language model."""
    if not _has_vision(config):
        if with_images:
            raise InputError(
                f"model.name: {settings.model.name} is a text model, and {settings.data.label} has images. "
                "Choose a vision model, or set data.images = false to train on the text alone."
            )
        return False
    if not (with_images or settings.lora.vision or _starts_from_vision_adapter(settings)) and _mlx_lm_has(config):
        return False
    if trains and settings.method.needs.head:
        raise InputError(f"model.name: {settings.method.name} needs a model that mlx-lm loads, with lora.vision off.")
    return True


def read_config(folder: Path, settings: Settings) -> dict[str, Any]:
    try:
        config = dict(json.loads(read_text(folder / "config.json")))
    except (ValueError, TypeError) as error:
        raise InputError(f"model.name: {folder / 'config.json'} is not a JSON object: {error}.") from error
    return config | ({"model_type": settings.model.type} if settings.model.type else {})


def _has_vision(config: dict[str, Any]) -> bool:
    """Omni models keep their vision config one level down."""
    tables = [config, *(value for value in config.values() if isinstance(value, dict) and "vision_config" in value)]
    return any(value and _VISION_KEY.search(key) for table in tables for key, value in table.items())


def _mlx_lm_has(config: dict[str, Any]) -> bool:
    kind = str(config.get("model_type"))
    kind = MODEL_REMAPPING.get(kind, kind)
    return "model_file" in config or (kind.isidentifier() and find_spec(f"mlx_lm.models.{kind}") is not None)


def _starts_from_vision_adapter(settings: Settings) -> bool:
    """mlx-vlm names an adapter's layers from the top of the model, and mlx-lm from within a block."""
    config = read_adapter_config(Path(settings.model.adapter)) if settings.model.adapter else {}
    if is_peft(config):
        with safe_open(peft_weights_file(Path(settings.model.adapter or "")), "numpy") as stored:
            return any(re.search("vision|visual|connector|projector", name) for name in stored.keys())  # noqa: SIM118
    return any(re.search(r"\.\d+\.", key) for key in config.get("lora_parameters", {}).get("keys") or ())
