"""Writes a policy as mlx-lm or mlx-vlm reads it, and proves it by loading it back.

Every comparison is made in float32. Half precision's own rounding is larger than a short run's whole effect.
"""

import json
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_unflatten
from mlx_lm.utils import save_config

from engine.core.control import Control
from engine.core.errors import InputError, TillerError
from engine.core.records import LEAST_UPDATE_KEPT, Metrics
from engine.export.companions import end_tokens, write_companions, write_run_settings
from engine.export.whole_models import (
    fused,
    in_base_layout,
    model_weights,
    rounded,
    share_kept,
    stored_weights,
    write_base_config,
    write_weights,
)
from engine.host.device import float32_tolerance
from engine.host.partials import link_or_copy
from engine.methods.ppo import Ppo
from engine.methods.reward import SCORE_HEAD
from engine.models.policy import Policy, Weights, is_head
from engine.models.reward_model import RewardModel, last_hidden
from engine.models.weights.adapters import ADAPTER_WEIGHTS
from engine.models.weights.bases import base_entries
from engine.models.weights.peft import write_peft
from engine.models.weights.precision import FLOAT_TYPES, float_type, in_float32

# Of the largest logit.
_RELATIVE_TOLERANCE = 1e-4
_PROBED_TOKENS = 16


class Export:
    """`master` holds the trained weights in float32. The policy's own may be rounded, and stay as they are.

    Networks are made afresh for each use and never kept, so that a large model is not held whole in float32.
    """

    def __init__(self, policy: Policy, master: Weights, folder: Path) -> None:
        self._policy, self._master, self._folder = policy, master, folder
        self._expected = self._logits(self._trained)

    def as_trained(self) -> Metrics:
        """An adapter for the base model. Full weights are a model folder of their own as well."""
        policy = self._policy
        if not policy.settings.lora.rank:
            return self.as_whole_model(None, for_transformers=False)
        trained = {name: weight for name, weight in self._master.items() if not is_head(name)}
        mx.save_safetensors(str(self._folder / "adapters.safetensors"), _adapter_weights(policy.network) | trained)
        self._write_adapter_config()
        self._write_head()
        write_run_settings(policy, self._folder)
        difference = self._check_adapter(self._expected)
        self._check_scores(self._trained, policy.settings.model.dtype)
        return self._report(is_adapter=True, is_whole_model=False, difference=difference)

    def as_peft(self) -> Metrics:
        policy, model = self._policy, self._policy.settings.model
        if not policy.settings.lora.rank or policy.head_name == SCORE_HEAD:
            raise InputError("--as peft writes a LoRA adapter of a model that writes. For this run, use --as fused.")
        base = base_entries(model.name, policy.folder)
        write_peft(self._trained(), policy.config["model_type"], policy.settings.lora, base, self._folder)
        write_run_settings(policy, self._folder)
        report = self._report(is_adapter=True, is_whole_model=False, difference=self._check_adapter(self._expected))
        return report | {"library": "peft", "base_is_for_mlx": stored_weights(policy.folder) is None}

    def as_whole_model(self, precision: str | None, for_transformers: bool = True) -> Metrics:
        policy, folder = self._policy, self._folder
        precision, written = self._fused_in(precision)
        # Full weights were unpacked for training, and no longer fit a quantised base.
        is_adapter = not policy.settings.lora.rank and "quantization" not in policy.config and "bit" not in precision
        if relaid := self._in_base_layout(precision) if for_transformers else None:
            is_adapter = False
            write_base_config(policy, precision, folder)
            write_weights(relaid, folder, in_one_file=False, layout="pt")
        else:
            config = rounded(fused(self._trained()), precision, policy)[1]
            save_config(config, folder / "config.json", keep_vision_config=policy.backend.library == "mlx-vlm")
            write_weights(model_weights(written()), folder, in_one_file=is_adapter)
        write_companions(policy, folder)
        self._write_head()
        if is_adapter:
            link_or_copy(folder / "model.safetensors", folder / "adapters.safetensors")
            self._write_adapter_config()

        # Only now that the folder is complete, since one file can change how another loads.
        intended = self._expected if precision == "float32" else self._logits(written)
        loaded = self._compare("Loaded back, the export's", self._load_written, intended)
        if is_adapter:
            self._check_adapter(intended)
        self._check_scores(written, "float32")
        report = self._report(is_adapter, is_whole_model=True, difference=_largest(loaded - self._expected))
        return report | {"dtype": precision, "update_kept": self._share_kept(self._load_written)}

    def as_ollama(self, precision: str | None) -> Metrics:
        """The fused model as GGUF, and a `Modelfile`. MLX cannot run that file, so its weights are checked before."""
        from engine.export import modelfile  # Every run imports this module, and only this export needs gguf.
        from engine.export.gguf_file import GgufFile

        policy, file = self._policy, GgufFile(self._policy)
        (self._folder / modelfile.FILE).write_text(modelfile.modelfile(policy), encoding="utf-8")
        precision, written = self._fused_in(precision)
        file.write(model_weights(written()), precision, self._folder)
        difference = _largest(self._logits(written) - self._expected)
        report = self._report(is_adapter=False, is_whole_model=True, difference=difference)
        return report | {"library": "ollama", "dtype": precision, "update_kept": self._share_kept(written)}

    def _fused_in(self, precision: str | None) -> tuple[str, Callable[[], nn.Module]]:
        """With no `precision`, the one it was trained in, or float32 if that would lose the update."""
        self._compare("With the adapter added in, the model's", lambda: fused(self._trained()), self._expected)
        chosen = precision or self._precision_that_keeps_the_update()
        return chosen, lambda: rounded(fused(self._trained()), chosen, self._policy)[0]

    def _in_base_layout(self, precision: str) -> Weights | None:
        """None where MLX's own layout is the base's too, or is the only one that these weights have."""
        policy = self._policy
        is_packed = precision not in FLOAT_TYPES or "quantization" in policy.config
        if is_packed or not (stored := stored_weights(policy.folder)):
            return None
        base, trained = (model_weights(fused(make())) for make in (self._load_base, self._trained))
        if all(name in stored and stored[name].shape == each.shape for name, each in base.items()):
            return None
        return in_base_layout(stored, base, trained, self._changed(base), policy, FLOAT_TYPES[precision])

    def _changed(self, base: Weights) -> list[str]:
        adapted = [f"{name}.weight" for name, module in self._policy.network.named_modules() if "lora_a" in module]
        return adapted or [
            name for name in (base if self._policy.settings.model.adapter else self._master) if name in base
        ]

    def _trained(self) -> nn.Module:
        network = in_float32(self._policy.network)
        network.update(tree_unflatten(list(self._master.items())))
        return network

    def _load_base(self) -> nn.Module:
        return self._policy.backend.load_network(self._policy.folder, self._policy.settings.model)[0]

    def _load_written(self) -> nn.Module:
        """As its own library loads it, with nothing rounded."""
        exact = self._policy.settings.model.model_copy(update={"dtype": "float32", "quantize": None})
        return self._policy.backend.load_network(self._folder, exact)[0]

    def _precision_that_keeps_the_update(self) -> str:
        own = float_type(self._policy.network)
        if own == "float32":
            return own
        kept = self._share_kept(lambda: rounded(fused(self._trained()), own, self._policy)[0])
        return own if kept is None or kept >= LEAST_UPDATE_KEPT else "float32"

    def _share_kept(self, written: Callable[[], nn.Module]) -> float | None:
        base, exact, held = (model_weights(fused(make())) for make in (self._load_base, self._trained, written))
        return share_kept(base, exact, held, self._changed(base))

    def _logits(self, make: Callable[[], nn.Module]) -> mx.array:
        backend = self._policy.backend
        logits = backend.logits(in_float32(make()).eval(), backend.sample_prompt)[:, -_PROBED_TOKENS:]
        mx.eval(logits)
        return logits

    def _compare(self, subject: str, make: Callable[[], nn.Module], expected: mx.array) -> mx.array:
        logits = self._logits(make)
        difference = _largest(logits - expected)
        if not difference <= float32_tolerance(_RELATIVE_TOLERANCE) * _largest(expected):
            raise TillerError(f"{subject} logits differ from the policy's by {difference:.3g}.")
        return logits

    def _check_adapter(self, expected: mx.array) -> float:
        def loaded_back() -> nn.Module:
            settings, network = self._policy.settings, self._load_base()
            model = settings.model.model_copy(update={"adapter": str(self._folder)})
            self._policy.backend.start_from_adapter(network, settings.model_copy(update={"model": model}))
            return network

        return _largest(self._compare("Loaded back, the export's", loaded_back, expected) - expected)

    def _check_scores(self, make: Callable[[], nn.Module], dtype: str) -> None:
        """A reward model is loaded back as the methods that take one load it."""
        policy = self._policy
        if policy.head_name != SCORE_HEAD:
            return
        method = Ppo(name="ppo", reward_model=str(self._folder.resolve()))
        model = policy.settings.model.model_copy(update={"dtype": dtype})
        loaded = RewardModel(policy.settings.model_copy(update={"method": method, "model": model}), Control())
        loaded.network, network, rows = in_float32(loaded.network), in_float32(make()), [policy.backend.sample_tokens]
        expected = network[SCORE_HEAD](last_hidden(network, rows))[:, 0]
        difference = _largest(loaded.score_tokens(rows) - expected)
        if not difference <= float32_tolerance(_RELATIVE_TOLERANCE) * max(1.0, _largest(expected)):
            raise TillerError(f"Loaded back, the export's score differs from the trained one by {difference:.3g}.")

    def _write_adapter_config(self) -> None:
        policy = self._policy
        base = base_entries(policy.settings.model.name, policy.folder)
        (self._folder / "adapter_config.json").write_text(json.dumps(base | policy.adapter_config, indent=2) + "\n")

    def _write_head(self) -> None:
        """In a file of its own, since mlx-lm refuses an adapter that holds other tensors."""
        if name := self._policy.head_name:
            self._policy.network[name].save_weights(str(self._folder / f"{name}.safetensors"))

    def _report(self, is_adapter: bool, is_whole_model: bool, difference: float) -> Metrics:
        policy, model = self._policy, self._policy.settings.model
        with policy.as_reference():
            change = _largest(self._logits(lambda: policy.network) - self._expected)
        of_base = policy.config.get("eos_token_id", policy.chat.tokenizer.eos_token_id)
        listed = of_base if isinstance(of_base, list) else [of_base]
        unlisted = [each for each in end_tokens(policy) if each not in listed]
        return {
            "base_model": policy.settings.model.name,
            "library": policy.backend.library,
            "head": policy.head_name,
            "extra_end_tokens": policy.chat.tokenizer.convert_ids_to_tokens(unlisted),
            "adapter": is_adapter,
            "whole_model": is_whole_model,
            "reload_difference": difference,
            "change_from_start": change,
            "change_from_base": _largest(self._logits(self._load_base) - self._expected) if model.adapter else change,
        }


def _adapter_weights(network: nn.Module) -> Weights:
    """Frozen ones too: a run may start from an adapter, and train only one side of it."""
    adapted = ((name, module) for name, module in network.named_modules() if "lora_a" in module)
    return {f"{name}.{key}": module[key] for name, module in adapted for key in ADAPTER_WEIGHTS if key in module}


def _largest(values: mx.array) -> float:
    return float(mx.abs(values).max())
