"""The gated delta rule of Qwen3.5 and its relatives, in a form whose backward pass fits in memory.

In training mode, mlx-lm loops over tokens and keeps a state for each. mlx-vlm's chunked form keeps one for each chunk,
and here only while its own layer is in hand. MLX's fused kernel gives the forward pass, where it has one. Its gradient
is not used: before M5 that holds a state for each token, and it adds up in no fixed order, so a resume would differ.
"""

import io
from functools import cache
from typing import Any

import mlx.core as mx

from engine.host.patching import Function

# Longer chunks hold more per token, and shorter ones more states.
DELTA_CHUNK_TOKENS = 32
_TOLERANCE = 1e-2


def gated_delta(usual: Function, *arrays: Any) -> Any:
    q, k, v, g, beta, state, mask, *chunk_size = arrays
    # A chunk size marks the call below. The chunked form has no gate per channel, which Kimi Linear uses.
    if chunk_size or g.ndim > 3 or state is None:
        return usual(*arrays)
    if mask is not None:  # Padding neither decays the state nor writes to it. The kernel takes no mask.
        g, beta = mx.where(mask[..., None], g, 1), mx.where(mask[..., None], beta, 0)
    rule: Any = mx.custom_function(_fused if _has_kernel(q.shape[2:], v.shape[2:]) else _chunked)
    rule.vjp(_chunked_gradient)
    return rule(q, k, v, g, beta, state)


def _chunked(*arrays: mx.array) -> list[mx.array]:
    from mlx_vlm.models.qwen3_5.gated_delta import gated_delta_chunked  # Takes seconds.

    rule: Function = gated_delta_chunked
    return list(rule(*arrays, None, min(DELTA_CHUNK_TOKENS, arrays[0].shape[1])))


def _chunked_gradient(arrays: Any, cotangents: list[mx.array], _: object) -> tuple[mx.array, ...]:
    return tuple(mx.vjp(_chunked, mx.depends(list(arrays), list(cotangents)), list(cotangents))[1])


def _fused(*arrays: mx.array) -> list[mx.array]:
    """MLX would round the gate to the queries' type, and in bfloat16 a decay of 0.999 is none."""
    q, k, v, g, beta, state = (each.astype(mx.float32) for each in arrays)
    output, state = mx.fast.gated_delta_update(q, k, v, g, beta, state)
    return [output.astype(arrays[2].dtype), state]


@cache
def _has_kernel(key_heads: tuple[int, int], value_heads: tuple[int, int]) -> bool:
    """One that agrees with the chunked form. For other heads, and on a CPU, MLX loops over the tokens too."""
    tokens = (1, DELTA_CHUNK_TOKENS)
    gates, state = (*tokens, value_heads[0]), (1, *value_heads, key_heads[1])
    shapes = [tokens + key_heads, tokens + key_heads, tokens + value_heads, gates, gates, state]
    q, k, v, g, beta, start = (mx.random.normal(shape, key=mx.random.key(n)) for n, shape in enumerate(shapes))
    arrays = q, k / mx.linalg.norm(k, axis=-1, keepdims=True), v, mx.sigmoid(g + 3), mx.sigmoid(beta), start
    fused = _fused(*arrays)
    return _is_one_operation(fused) and all(
        mx.linalg.norm(ours - theirs) < _TOLERANCE * mx.linalg.norm(theirs)
        for ours, theirs in zip(fused, _chunked(*arrays), strict=True)
    )


def _is_one_operation(outputs: list[mx.array]) -> bool:
    mx.export_to_dot(graph := io.StringIO(), *outputs)
    return "GatedDeltaUpdate" in graph.getvalue()
