"""The gated delta rule of Qwen3.5 and its relatives, in a form whose backward pass fits in memory.

Wherever it cannot use its Metal kernel, which has no gradient, mlx-lm loops over tokens and keeps a state matrix for
each. mlx-vlm's chunked form keeps one for each chunk, and under a checkpoint only while its own layer is in hand.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx

from engine.host.internals import GATED_DELTA_RULES
from engine.host.patching import replaced

# Longer chunks hold more per token, and shorter ones more states.
CHUNK_TOKENS = 32

Rule = Callable[..., tuple[mx.array, mx.array]]


@contextmanager
def chunked_gated_delta() -> Iterator[None]:
    loaded = {sys.modules[module]: name for module, name in GATED_DELTA_RULES.items() if module in sys.modules}
    with ExitStack() as stack:
        if loaded:
            from mlx_vlm.models.qwen3_5.gated_delta import gated_delta_chunked  # Takes seconds.

            for module, name in loaded.items():
                stack.enter_context(replaced(module, name, _chunked(gated_delta_chunked, getattr(module, name))))
        yield


def _chunked(chunked_rule: Rule, usual_rule: Rule) -> Rule:
    def rule(q: mx.array, k: mx.array, v: mx.array, g: mx.array, beta: mx.array, state: Any, mask: Any = None) -> Any:
        if g.ndim > 3 or state is None:  # The chunked form has no gate per channel, which Kimi Linear uses.
            return usual_rule(q, k, v, g, beta, state, mask)
        size = min(CHUNK_TOKENS, q.shape[1])
        return mx.checkpoint(lambda *arrays: chunked_rule(*arrays, mask, size))(q, k, v, g, beta, state)

    return rule
