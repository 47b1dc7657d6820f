"""The type that a model will compute in on this device, found without loading or downloading its weights."""

import json
from contextlib import suppress
from pathlib import Path

import mlx.core as mx
from safetensors import SafetensorError, safe_open

from engine.host.device import compute_dtype
from engine.host.hub import tensor_types
from engine.models.weights.names import Config, language_config
from engine.models.weights.precision import FLOAT_TYPES
from engine.settings import ModelSettings

_STORED_NAMES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}


def expected_float_type(folder: Path, config: Config, model: ModelSettings) -> mx.Dtype:
    """Weights that are at hand come before the config, since a conversion may leave that as it was."""
    if chosen := compute_dtype(model.dtype):
        return chosen
    tables = (config, language_config(config))
    named = [table[key] for table in tables for key in ("dtype", "torch_dtype") if str(table.get(key)) in FLOAT_TYPES]
    stored = _types_in(folder)
    if not (stored or named or Path(model.name).is_absolute()):
        stored = tensor_types(model.name, next(iter(stored_files(folder).values()), "model.safetensors"), folder.name)
    # As in a loaded network, the narrowest decides. Most checkpoints are in bfloat16.
    return FLOAT_TYPES[[*(name for code, name in _STORED_NAMES.items() if code in stored), *named, "bfloat16"][0]]


def stored_files(folder: Path) -> dict[str, str]:
    """The file of each weight, where the model has an index of them."""
    index = folder / "model.safetensors.index.json"
    return dict(json.loads(index.read_bytes()).get("weight_map", ())) if index.is_file() else {}


def _types_in(folder: Path) -> set[str]:
    types = set()
    for path in folder.glob("model*.safetensors"):
        # Loading the model says what is wrong with a file.
        with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
            types |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    return types
