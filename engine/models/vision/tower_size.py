"""How much a vision tower computes for a prompt's images. Towers tile, window and merge patches each in their own way,
so this reads the shapes off the tower's graph, which is built and never evaluated.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import mlx.core as mx
from mlx import nn

from engine.host.patching import replaced
from engine.models.memory.costs import TowerSize
from engine.models.vision.features import embed
from engine.tokens.prompt import Prompt


def tower_size(network: nn.Module, prompt: Prompt) -> TowerSize:
    if prompt.image_inputs and TowerSize not in prompt.cache:
        prompt.cache[TowerSize] = _traced(network, prompt)
    size: TowerSize = prompt.cache.get(TowerSize, TowerSize())
    return size


def _traced(network: nn.Module, prompt: Prompt) -> TowerSize:
    inputs, outputs, scores = [0], [0], [0]

    def counting(call: Callable[..., mx.array]) -> Callable[..., mx.array]:
        def linear(layer: nn.Module, x: mx.array) -> mx.array:
            inputs.append(x.size)
            scores.append(0)  # A layer may attend window by window, and ends with a projection.
            outputs.append((y := call(layer, x)).size)
            return y

        return linear

    attend = mx.fast.scaled_dot_product_attention

    def attention(q: mx.array, k: mx.array, *others: Any, **named: Any) -> mx.array:
        scores[-1] += q.size // q.shape[-1] * k.shape[-2]
        return attend(q, k, *others, **named)

    with ExitStack() as stack:
        stack.enter_context(replaced(mx.fast, "scaled_dot_product_attention", attention))
        for kind in (nn.Linear, nn.QuantizedLinear):
            stack.enter_context(replaced(kind, "__call__", counting(kind.__call__)))
        embed(network, prompt)
    return TowerSize(sum(inputs), sum(outputs), max(outputs), sum(scores), max(scores))
