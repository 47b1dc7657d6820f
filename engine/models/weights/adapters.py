"""Which layers an adapter goes on, starting from one, and its dropout."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
from mlx import nn

from engine.core.errors import InputError, nearest
from engine.core.randomness import Key, derive_seed
from engine.models.weights.names import LANGUAGE, Config, is_language, language_side
from engine.models.weights.peft import in_mlx_layout, is_peft, peft_weights_file
from engine.settings import LoraSettings, Settings
from engine.settings.loading import adapter_shape, read_adapter_config

ADAPTER_WEIGHTS = ("lora_a", "lora_b", "m")


def chosen_layers(network: nn.Module, lora: LoraSettings) -> dict[str, nn.Module]:
    """By their full names: the linear layers of the blocks, and of a tower, that the settings pick out.

    As in PEFT, a target is a name's last part, or its last few.
    """
    blocks = language_side(network).layers
    if (lora.layers or 0) > len(blocks):
        raise InputError(f"lora.layers: the model has only {len(blocks)} blocks.")
    adapted_blocks = blocks[-(lora.layers or 0) :] if lora.language else []
    inside = {id(module) for block in adapted_blocks for module in block.modules()}
    layers = {}
    for name, module in network.named_modules():
        is_of_tower = lora.vision and LANGUAGE in network and not is_language(name)
        if "Linear" in type(module).__name__ and (id(module) in inside or is_of_tower):
            layers[name] = module
    # An adapted layer holds the one that it wraps, which is no layer of its own.
    for name in [name for name, module in layers.items() if "lora_a" in module]:
        layers.pop(f"{name}.linear", None)
    for target in lora.target_modules or ():
        if not any(is_target(name, [target]) for name in layers):
            known = sorted({name.rpartition(".")[2] for name in layers})
            raise InputError(
                f"lora.target_modules: no layer that can be adapted is named '{target}' "
                f"(nearest: {nearest(target, known or [''])}). This model's are {', '.join(known)}."
            )
    return {name: module for name, module in layers.items() if is_target(name, lora.target_modules)}


def is_target(name: str, targets: list[str] | None) -> bool:
    return not targets or any(f".{name}".endswith(f".{target}") for target in targets)


def check_adapter_is_as_chosen(network: nn.Module, lora: LoraSettings) -> None:
    """One that a run starts from brings its own layers."""
    if lora.target_modules or lora.layers:
        of_sides = chosen_layers(network, lora.model_copy(update={"target_modules": None, "layers": None}))
        if {name for name, module in of_sides.items() if "lora_a" in module} != chosen_layers(network, lora).keys():
            raise InputError(
                "lora.target_modules and lora.layers: model.adapter is on other layers. Unset them, to train those."
            )


def checked_adapter_config(settings: Settings) -> Config:
    """That of `model.adapter`, which must have the shape that the settings give."""
    config = read_adapter_config(folder := Path(settings.model.adapter or ""))
    for key, value in adapter_shape(config).items():
        if not math.isclose(getattr(settings.lora, key), value):
            raise InputError(f"lora.{key}: the adapter in {folder} has {value:g}. Set it to that, or unset it.")
    if is_peft(config):
        peft_weights_file(folder)
    return config


def apply_adapter(
    network: nn.Module, settings: Settings, apply: Callable[[nn.Module, str], object], has_full_names: bool = False
) -> Config:
    """Puts on `model.adapter`, if there is one, with the library's `apply`, and gives its config."""
    if not settings.model.adapter:
        return {}
    folder, config = Path(settings.model.adapter), checked_adapter_config(settings)
    try:
        with in_mlx_layout(folder, config, network, settings, has_full_names) as (converted, config):
            apply(network, str(converted))
    except (OSError, ValueError, RuntimeError, AttributeError, LookupError) as error:
        raise InputError(f"model.adapter: {folder} does not fit this model: {error!s:.400}") from error
    return {key: config[key] for key in ("fine_tune_type", "num_layers", "lora_parameters") if key in config}


class AdapterDropout:
    """Its masks follow from the step, the pass and the layer. A resumed step, or a block that is run again for its
    gradient, therefore drops the same inputs. Outside `in_pass`, nothing is dropped.
    """

    def __init__(self, network: nn.Module, share: float) -> None:
        self.share, self.step = share, Key()
        self.key: Key | None = None
        for name, module in network.named_modules() if share else ():
            if "lora_a" in module and "lora_a" in module.trainable_parameters():
                module.dropout = _Mask(self, name)

    @contextmanager
    def in_pass(self, number: int) -> Iterator[None]:
        self.key = (*self.step, number)
        try:
            yield
        finally:
            self.key = None


class _Mask(nn.Module):
    def __init__(self, dropout: AdapterDropout, layer: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self.dropout, self.layer = dropout, layer

    def __call__(self, inputs: mx.array) -> mx.array:
        if (key := self.dropout.key) is None:
            return inputs
        kept = 1 - self.dropout.share
        seed = derive_seed(*key, "dropout", self.layer, *inputs.shape)
        return mx.where(mx.random.bernoulli(kept, inputs.shape, key=mx.random.key(seed)), inputs * (1 / kept), 0)
