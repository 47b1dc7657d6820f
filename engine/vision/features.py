"""Takes a prompt's images through the vision tower, no more often than need be."""

from collections import OrderedDict
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx import nn

from engine.host.internals import REMEMBERED_POSITIONS
from engine.vision.prompts import Features, PromptWithImages


def embed(network: nn.Module, prompt: list[int]) -> Features:
    """Lazily: the tower runs only if the embeddings are evaluated."""
    inputs = dict(prompt.inputs) if isinstance(prompt, PromptWithImages) else {}
    pixels, mask = inputs.pop("pixel_values", None), inputs.pop("attention_mask", None)
    remind(network, {})
    found = network.get_input_embeddings(mx.array([prompt]), pixels, mask=mask, **inputs).to_dict()
    embeddings_1TD = found.pop("inputs_embeds")
    arguments = {name: value for name, value in found.items() if value is not None}
    return Features(embeddings_1TD, arguments, remembered(network))


def remembered(network: nn.Module) -> dict[str, Any]:
    return {name: getattr(network.language_model, name, None) for name in REMEMBERED_POSITIONS}


def remind(network: nn.Module, values: dict[str, Any]) -> None:
    """Qwen's and GLM's language models keep positions from their last call, which may have been another prompt's."""
    for name in REMEMBERED_POSITIONS:
        if hasattr(network.language_model, name):
            setattr(network.language_model, name, values.get(name))


class FeatureCache:
    """The features of a tower whose weights do not change. The least recently used go first."""

    def __init__(self, network: nn.Module, words_train: bool) -> None:
        self._network, self._words_train = network, words_train
        self._kept: OrderedDict[str, Features] = OrderedDict()
        self._limit = self.size_bytes = 0

    def limit_to(self, limit_bytes: int) -> None:
        self._limit = limit_bytes
        while self.size_bytes > limit_bytes:
            self.size_bytes -= _size(self._kept.popitem(last=False)[1])

    def features_of(self, prompt: PromptWithImages) -> Features:
        if self not in prompt.features:
            prompt.features[self] = self._kept.get(prompt.digest) or self._compute(prompt)
        if prompt.digest in self._kept:
            self._kept.move_to_end(prompt.digest)
        features = prompt.features[self]
        if features.slots_1T1 is None:
            return features
        embeddings_1TD = mx.where(features.slots_1T1, features.embeddings_1TD, self._words(prompt))
        return replace(features, embeddings_1TD=embeddings_1TD)

    def _compute(self, prompt: PromptWithImages) -> Features:
        features = embed(self._network, prompt)
        if self._words_train:
            slots_1T1 = mx.not_equal(features.embeddings_1TD, self._words(prompt)).any(axis=-1, keepdims=True)
            features = replace(features, slots_1T1=slots_1T1)
        mx.eval(features.arrays)
        if _size(features) <= self._limit:
            self._kept[prompt.digest] = features
            self.size_bytes += _size(features)
            self.limit_to(self._limit)
        return features

    def _words(self, prompt: PromptWithImages) -> mx.array:
        return embed(self._network, list(prompt)).embeddings_1TD


def _size(features: Features) -> int:
    return sum(array.nbytes for array in features.arrays)
