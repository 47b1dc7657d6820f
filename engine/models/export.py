"""Writes a policy as mlx-lm or mlx-vlm reads it, and proves it by loading it back."""

import json
import os
import shutil
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS, save_config

from engine.errors import TillerError
from engine.models.policy import Policy, is_head
from engine.models.reward_model import RewardModel
from engine.models.sharing_check import tolerance_for
from engine.records import Figures
from engine.settings.alignment_methods import Ppo, Reward
from engine.trainer import Control

_RELATIVE_TOLERANCE = 1e-4


def export_policy(policy: Policy, folder: Path) -> Figures:
    """An adapter for the base model. Full weights are a model folder of their own as well."""
    settings = policy.settings
    adapter_file = folder / "adapters.safetensors"
    is_whole_model = not settings.lora.rank
    # Full weights were unpacked for training, and no longer fit a quantised base.
    is_adapter = not (is_whole_model and "quantization" in policy.config)
    if is_whole_model:
        write_model(policy, folder)
    if is_adapter:
        if is_whole_model:
            _link_or_copy(folder / "model.safetensors", adapter_file)
        else:
            mx.save_safetensors(str(adapter_file), policy.adapter_weights())
        config = {"model": settings.model.name, **policy.adapter_config}
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    write_head(policy, folder)

    # Only now that the folder is complete, since one file can change how another loads.
    ways_to_load = [(folder, None)] * is_whole_model + [(policy.folder, folder)] * is_adapter
    trained = probe(policy.network, policy)
    difference = max(largest(probe(policy.load_plainly(*way), policy) - trained) for way in ways_to_load)
    if not difference <= _RELATIVE_TOLERANCE * largest(trained):
        raise TillerError(f"Loaded back, the export's logits differ from the policy's by {difference:.3g}.")
    if policy.head_name == Reward.head:
        _check_scores(policy, folder)
    with policy.as_reference():
        change = largest(probe(policy.network, policy) - trained)
    return {
        "base_model": settings.model.name,
        "library": policy.library,
        "head": policy.head_name,
        "adapter": is_adapter,
        "whole_model": is_whole_model,
        "reload_difference": difference,
        "change_from_start": change,
    }


def _check_scores(policy: Policy, folder: Path) -> None:
    """Loaded back as the methods that take a reward model load one."""
    user = policy.settings.model_copy(update={"method": Ppo(name="ppo", reward_model=str(folder.resolve()))})
    tokens = policy.sample_tokens
    trained = policy.logprobs_and_head([tokens[:1]], [[*tokens[1:], 0]], 1.0)[1][0, len(tokens) - 1]
    difference = largest(RewardModel(user, Control()).score_tokens([tokens]) - trained)
    if not difference <= tolerance_for(policy.network) * max(1.0, largest(trained)):
        raise TillerError(f"Loaded back, the export's score differs from the trained one by {difference:.3g}.")


def write_head(policy: Policy, folder: Path) -> None:
    """In a file of its own, since mlx-lm refuses an adapter that holds other tensors."""
    if policy.head_name:
        policy.network[policy.head_name].save_weights(str(folder / f"{policy.head_name}.safetensors"))


def write_model(policy: Policy, folder: Path) -> None:
    for pattern in DEFAULT_ALLOW_PATTERNS:
        for file in policy.folder.glob(pattern):
            if ".safetensors" not in file.name and file.name != "adapter_config.json":
                shutil.copyfile(file, folder / file.name)
    config = {key: value for key, value in policy.config.items() if not key.startswith("quantization")}
    save_config(config, folder / "config.json", keep_vision_config=policy.library == "mlx-vlm")
    weights = {
        name: each for name, each in dict(tree_flatten(policy.network.parameters())).items() if not is_head(name)
    }
    mx.save_safetensors(str(folder / "model.safetensors"), weights, metadata={"format": "mlx"})
    # Without an index, mlx-vlm takes every safetensors file in the folder for a part of the model.
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def probe(network: nn.Module, policy: Policy) -> mx.array:
    network.eval()
    logits = policy.probe_logits(network).astype(mx.float32)
    mx.eval(logits)
    return logits


def largest(values: mx.array) -> float:
    return float(mx.abs(values).max())
