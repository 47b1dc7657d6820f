"""The number formats of a network, and copies of it in other ones. Copies are lazy, and leave the original alone."""

import copy
from statistics import mode
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from engine.models.passes.bodies import head_owner

FLOAT_TYPES = {"float16": mx.float16, "bfloat16": mx.bfloat16, "float32": mx.float32}


def float_type(network: nn.Module) -> str:
    """The type that it computes in. Adapters and heads are float32 in any network, so a narrower type decides."""
    dtypes = {weight.dtype for weight in dict(tree_flatten(network.parameters())).values()}
    return next((name for name, dtype in FLOAT_TYPES.items() if dtype in dtypes), "float32")


def precision_name(network: nn.Module) -> str:
    """Such as `bfloat16`, or `4-bit, float16` where its layers are packed."""
    bits = [module.bits for module in network.modules() if "scales" in module]
    return f"{mode(bits)}-bit, {float_type(network)}" if bits else float_type(network)


def cloned(network: nn.Module) -> nn.Module:
    """New modules around the same arrays."""

    def clone(part: Any) -> Any:
        if isinstance(part, nn.Module):
            module = copy.copy(part)
            dict.update(module, {name: clone(child) for name, child in part.items()})
            return module
        if type(part) is dict:
            return {name: clone(child) for name, child in part.items()}
        return [clone(child) for child in part] if type(part) is list else part

    module: nn.Module = clone(network)
    return module


def in_float32(network: nn.Module) -> nn.Module:
    """A copy with every weight in float32. Once evaluated and kept, it takes twice a half-precision model's memory."""
    widened = cloned(network)
    widened.set_dtype(mx.float32)
    return widened


def computing_in_float32(network: nn.Module) -> nn.Module:
    """A copy whose results hold no half-precision rounding, so that a check can tell a small fault from none.

    The language model's matrices stay narrow. Each is widened by the product that uses it, and only for that long.
    """
    widened = in_float32(network)
    originals = dict(head_owner(network).named_modules())
    for name, module in head_owner(widened).named_modules():
        if "Linear" in type(module).__name__ and "weight" in module:
            module.weight = originals[name].weight
    return widened
