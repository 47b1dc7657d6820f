"""Which layers an adapter goes on, and its dropout."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx
from mlx import nn

from engine.core.errors import InputError, nearest
from engine.core.randomness import Key, derive_seed
from engine.models.memory.costs import LANGUAGE
from engine.settings import LoraSettings


def chosen_layers(network: nn.Module, lora: LoraSettings) -> dict[str, nn.Module]:
    """By their full names: the linear layers of the blocks, and of a tower, that the settings pick out.

    As in PEFT, a target is a name's last part, or its last few.
    """
    blocks = network.get(LANGUAGE, network).layers
    if (lora.layers or 0) > len(blocks):
        raise InputError(f"lora.layers: the model has only {len(blocks)} blocks.")
    inside = (
        {id(module) for block in blocks[-(lora.layers or 0) :] for module in block.modules()}
        if lora.language
        else set()
    )
    layers = {}
    for name, module in network.named_modules():
        is_of_tower = lora.vision and LANGUAGE in network and name.partition(".")[0] != LANGUAGE
        if "Linear" in type(module).__name__ and (id(module) in inside or is_of_tower):
            layers[name] = module
    layers = {
        name: module
        for name, module in layers.items()
        if name.removesuffix(".linear") == name or "lora_a" not in layers.get(name.removesuffix(".linear"), {})
    }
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
