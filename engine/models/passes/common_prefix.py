"""The beginning that a step's prompts have in common, such as a system prompt. It is read once for all of them."""

import weakref
from dataclasses import dataclass

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from engine.core.prefixes import common_length
from engine.models.passes.array_trees import floats_in
from engine.models.passes.shared_prompt import CommonPrefix, prefill

# A whole number of these, so that questions which happen to begin alike seldom change it from step to step.
_STRIDE = 16
_LEAST_TOKENS = 32
# After it a prompt keeps its last token, and two more, since a cache takes one alone for decoding.
_LEAST_REST = 3


def common_tokens(prompts: list[list[int]]) -> list[int]:
    """It follows from the prompts alone, which keeps a resumed run exact. It is empty if it would save little."""
    if len(prompts) < 2:
        return []
    length = min(common_length(min(prompts), max(prompts)), min(map(len, prompts)) - _LEAST_REST) // _STRIDE * _STRIDE
    return prompts[0][:length] if length >= _LEAST_TOKENS else []


def read_common_prefix(network: nn.Module, tokens: list[int]) -> CommonPrefix:
    """Not yet evaluated."""
    return CommonPrefix(len(tokens), prefill(network, [[*tokens, 0]]))


@dataclass
class _Reading:
    tokens: list[int]
    weights: list["weakref.ref[mx.array]"]
    prefix: CommonPrefix


class KeptPrefixes:
    """The reference's last one, and the policy's, which holds only while its weights are the same arrays."""

    def __init__(self, network: nn.Module) -> None:
        self._network, self._kept = network, dict[bool, _Reading]()

    def of(self, tokens: list[int], is_reference: bool) -> CommonPrefix:
        weights = [] if is_reference else list(dict(tree_flatten(self._network.trainable_parameters())).values())
        kept = self._kept.get(is_reference)
        if kept and kept.tokens == tokens and all(old() is new for old, new in zip(kept.weights, weights, strict=True)):
            return kept.prefix
        prefix = read_common_prefix(self._network, tokens)
        self._kept[is_reference] = _Reading(tokens, list(map(weakref.ref, weights)), prefix)
        mx.eval(floats_in(prefix))
        return prefix
