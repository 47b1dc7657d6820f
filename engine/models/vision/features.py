"""Takes a prompt's images through the vision tower, no more often than need be, and measures what that takes."""

from collections import OrderedDict
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
from mlx import nn

from engine.host.internals import REMEMBERED_POSITIONS
from engine.host.patching import Function, wrapped
from engine.models.memory.costs import TowerSize
from engine.models.passes.attention import custom_attention, wrapped_attention
from engine.models.passes.cpu_math import is_in_cpu_math
from engine.models.passes.cpu_tower import cpu_tower
from engine.tokens.prompt import Prompt


@dataclass(frozen=True)
class Features:
    """A prompt as the language model takes it, with its images already through the vision tower."""

    embeddings_1TD: mx.array
    # Further arguments of the language model, such as position ids.
    arguments: dict[str, Any]
    # Positions that some models leave on their language model instead of returning them.
    remembered: dict[str, Any]
    # Which embeddings came from the tower. Kept only where the word embeddings train.
    slots_1T1: mx.array | None = None

    @property
    def arrays(self) -> list[mx.array]:
        parts = [self.embeddings_1TD, self.slots_1T1, *self.arguments.values(), *self.remembered.values()]
        flat = [each for part in parts for each in (part if isinstance(part, list | tuple) else [part])]
        return [each for each in flat if isinstance(each, mx.array)]


@custom_attention()
def embed(network: nn.Module, prompt: Prompt) -> Features:
    """Lazily: the tower runs only if the embeddings are evaluated."""
    inputs = dict(prompt.image_inputs)
    pixels, mask = inputs.pop("pixel_values", None), inputs.pop("attention_mask", None)
    remind(network, {})
    embedded = network.get_input_embeddings(mx.array([prompt.token_ids]), pixels, mask=mask, **inputs).to_dict()
    embeddings_1TD = embedded.pop("inputs_embeds")
    arguments = {name: value for name, value in embedded.items() if value is not None}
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

    def clear(self) -> None:
        self._kept.clear()
        self.size_bytes = 0

    def features_of(self, prompt: Prompt) -> Features:
        if self not in prompt.cache:
            prompt.cache[self] = self._kept.get(prompt.digest) or self._compute(prompt)
        if prompt.digest in self._kept:
            self._kept.move_to_end(prompt.digest)
        features: Features = prompt.cache[self]
        if features.slots_1T1 is None:
            return features
        embeddings_1TD = mx.where(features.slots_1T1, features.embeddings_1TD, self._words(prompt))
        return replace(features, embeddings_1TD=embeddings_1TD)

    def _compute(self, prompt: Prompt) -> Features:
        # They must be the same, whichever pass first asks for them.
        with cpu_tower() if is_in_cpu_math.get() else nullcontext(), custom_attention(takes_gradient=False):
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

    def _words(self, prompt: Prompt) -> mx.array:
        return embed(self._network, Prompt(prompt.token_ids)).embeddings_1TD


def _size(features: Features) -> int:
    return sum(array.nbytes for array in features.arrays)


def tower_size(network: nn.Module, prompt: Prompt) -> TowerSize:
    if prompt.image_inputs and TowerSize not in prompt.cache:
        prompt.cache[TowerSize] = _traced(network, prompt)
    size: TowerSize = prompt.cache.get(TowerSize, TowerSize())
    return size


def _traced(network: nn.Module, prompt: Prompt) -> TowerSize:
    """Each tower tiles, windows and merges in its own way, so this reads its graph, which is never evaluated."""
    inputs, outputs, scores = [0], [0], [0]

    def linear(usual: Function, layer: nn.Module, x: mx.array) -> Any:
        inputs.append(x.size)
        scores.append(0)  # A layer may attend window by window, and ends with a projection.
        outputs.append((y := usual(layer, x)).size)
        return y

    def attention(usual: Function, q: mx.array, k: mx.array, *others: Any, **named: Any) -> Any:
        mixed = usual(q, k, *others, **named)  # A call that MLX refuses is made again in another form.
        scores[-1] += q.size // q.shape[-1] * k.shape[-2]
        return mixed

    with (
        wrapped_attention(attention),
        wrapped(nn.Linear, "__call__", linear),
        wrapped(nn.QuantizedLinear, "__call__", linear),
    ):
        embed(network, prompt)
    return TowerSize(sum(inputs), sum(outputs), max(outputs), sum(scores), max(scores))
