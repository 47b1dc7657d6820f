"""Converts a LoRA between PEFT's layout and MLX's. PEFT stores each of its two matrices transposed."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
from mlx import nn

from engine.core.errors import InputError
from engine.models.weights.names import Config, stored_names, transformers_name
from engine.settings import LoraSettings, Settings

WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX, _HALVES = "base_model.model.", {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}


def adapter_config(lora: LoraSettings, blocks: int, keys: list[str] | None, kind: str = "lora") -> Config:
    """As mlx-lm and mlx-vlm read it."""
    parameters = {"rank": lora.rank, "scale": lora.alpha / lora.rank, "dropout": 0.0}
    named = {} if keys is None else {"keys": keys}
    return {"fine_tune_type": kind, "num_layers": blocks, "lora_parameters": parameters | named}


def is_peft(config: Config) -> bool:
    return "peft_type" in config


def peft_weights_file(folder: Path) -> Path:
    if not (file := folder / WEIGHTS_FILE).is_file():
        raise InputError(
            f"model.adapter: {folder} is a PEFT adapter with no {WEIGHTS_FILE}. "
            "Save it again with PEFT's save_pretrained(), which writes that file."
        )
    return file


def write_peft(network: nn.Module, model_type: str, lora: LoraSettings, base: Config, folder: Path) -> None:
    """Its targets are whole names, so PEFT adapts these layers and no others."""
    weights, targets = dict[str, mx.array](), []
    is_text = not any(name in network for name in ("vision_tower", "visual", "vision_model"))
    for name, module in network.named_modules():
        if "lora_a" not in module:
            continue
        if module.lora_a.ndim != 2 or "m" in module or "Embedding" in type(module).__name__:
            raise InputError(
                f"--as peft: {name} is a layer of experts, an embedding or DoRA, which PEFT lays out otherwise. "
                "Use --as fused, or train with lora.target_modules."
            )
        targets.append(theirs := transformers_name(name, model_type, is_text))
        weights |= {f"{_PREFIX}{theirs}.{half}": mx.contiguous(module[ours].T) for ours, half in _HALVES.items()}
    mx.save_safetensors(str(folder / WEIGHTS_FILE), weights, metadata={"format": "pt"})
    shape = {"r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout, "target_modules": sorted(targets)}
    kind = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none", "fan_in_fan_out": model_type == "gpt2"}
    named = {"base_model_name_or_path": base["model"], "revision": base.get("revision")}
    (folder / "adapter_config.json").write_text(
        json.dumps(kind | named | shape | {"inference_mode": True}, indent=2) + "\n"
    )


@contextmanager
def in_mlx_layout(
    folder: Path, config: Config, network: nn.Module, settings: Settings, has_full_names: bool
) -> Iterator[tuple[Path, Config]]:
    """A folder that mlx-lm or mlx-vlm can apply to the network, with its config. One of theirs is given as it is."""
    if not is_peft(config):
        yield folder, config
        return
    stored, weights = mx.load(str(peft_weights_file(folder))), dict[str, mx.array]()
    assert isinstance(stored, dict)
    model_type = getattr(network, "model_type", None) or network.config.model_type
    for name, module in network.named_modules():
        for theirs in stored_names(name, model_type) if "weight" in module else ():
            keys = {ours: f"{_PREFIX}{theirs}.{half}" for ours, half in _HALVES.items()}
            weights |= {
                f"{name}.{ours}": stored.pop(key).T.astype(mx.float32) for ours, key in keys.items() if key in stored
            }
    if stored or not weights:
        raise ValueError(f"this PEFT adapter's {min(stored, default='file')} belongs to none of its layers")
    names = sorted({name.rpartition(".")[0] for name in weights})
    layers, blocks = (names, -1) if has_full_names else _within_blocks(names, network)
    config = adapter_config(settings.lora, blocks, layers)
    with tempfile.TemporaryDirectory() as scratch:
        mx.save_safetensors(f"{scratch}/adapters.safetensors", weights)
        (Path(scratch) / "adapter_config.json").write_text(json.dumps(config))
        yield Path(scratch), config
        mx.eval(network.trainable_parameters())  # Reading is lazy, and the folder is about to go.


def _within_blocks(names: list[str], network: nn.Module) -> tuple[list[str], int]:
    """As mlx-lm names layers: from within a block, in the last so many blocks. Other choices keep their whole names."""
    modules = dict(network.named_modules())
    chosen = {id(modules[name]) for name in names}
    first = min((int(match[1]) for name in names if (match := re.search(r"\.(\d+)\.", name))), default=0)
    inner = [pair for block in network.layers[first:] for pair in block.named_modules()]
    keys = sorted({name for name, module in inner if id(module) in chosen})
    is_regular = {id(module) for name, module in inner if name in keys} == chosen
    return (keys, len(network.layers) - first) if is_regular else (names, -1)
