"""Writes a policy as mlx-lm reads it, and proves it by loading it back."""

import json
import os
import shutil
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import load_adapters
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS, save_config

from engine.errors import TillerError
from engine.models.loading import load_network
from engine.models.policy import Policy
from engine.records import Figures

_RELATIVE_TOLERANCE = 1e-4


def export_policy(policy: Policy, folder: Path) -> Figures:
    """An adapter for the base model. Full weights are a model folder of their own as well."""
    settings = policy.settings
    adapter_file = folder / "adapters.safetensors"
    is_whole_model = not settings.lora.rank
    # Full weights were unpacked for training, and no longer fit a quantised base.
    is_adapter = not (is_whole_model and "quantization" in policy.config)
    reloaded = []
    if is_whole_model:
        _write_model(policy, folder)
        reloaded.append(load_network(folder, settings.model)[0])
    if is_adapter:
        if is_whole_model:
            _link_or_copy(folder / "model.safetensors", adapter_file)
        else:
            mx.save_safetensors(str(adapter_file), policy.weights())
        config = {"model": settings.model.name, **policy.adapter_config}
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
        reloaded.append(load_adapters(load_network(policy.folder, settings.model)[0], str(folder)))

    trained = _logits(policy.network, policy)
    difference = max(_largest(_logits(network, policy) - trained) for network in reloaded)
    if not difference <= _RELATIVE_TOLERANCE * _largest(trained):
        raise TillerError(f"Loaded back, the export's logits differ from the policy's by {difference:.3g}.")
    with policy.as_reference():
        change = _largest(_logits(policy.network, policy) - trained)
    return {
        "base_model": settings.model.name,
        "adapter": is_adapter,
        "whole_model": is_whole_model,
        "reload_difference": difference,
        "change_from_start": change,
    }


def _write_model(policy: Policy, folder: Path) -> None:
    for pattern in DEFAULT_ALLOW_PATTERNS:
        for file in policy.folder.glob(pattern):
            if ".safetensors" not in file.name and file.name != "adapter_config.json":
                shutil.copyfile(file, folder / file.name)
    config = {key: value for key, value in policy.config.items() if not key.startswith("quantization")}
    save_config(config, folder / "config.json")
    weights = dict(tree_flatten(policy.network.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, metadata={"format": "mlx"})


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _logits(network: nn.Module, policy: Policy) -> mx.array:
    network.eval()
    logits: mx.array = network(mx.array([policy.sample_tokens])).astype(mx.float32)
    mx.eval(logits)
    return logits


def _largest(values: mx.array) -> float:
    return float(mx.abs(values).max())
