"""Puts trained weights back under the names and shapes of the base's checkpoint, which transformers can load.

mlx-lm and mlx-vlm rename a vision model's weights as they load, turn its convolutions round, and shift some norms.
Only what training changed is added to the stored tensors, so none of that has to be undone.
"""

from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from engine.models.policy import Weights
from engine.models.weights.hf_names import stored_names


def stored_weights(folder: Path) -> Weights | None:
    """Lazy. None if the checkpoint was converted for MLX, and so has MLX's own layout."""
    weights: Weights = {}
    for file in sorted(folder.glob("model*.safetensors")):
        arrays, metadata = mx.load(str(file), return_metadata=True)
        if metadata.get("format") == "mlx":  # type: ignore[union-attr]
            return None
        weights |= arrays  # type: ignore[arg-type]
    return weights or None


def in_base_layout(
    stored: Weights,
    base: Weights,
    trained: Weights,
    changed: list[str],
    model_type: str,
    dtype: mx.Dtype,
    may_round: Callable[[str], bool],
) -> Weights | None:
    """None if a weight that changed has no tensor of its own there, as where experts are stacked on loading."""
    keys = {name: next((key for key in stored_names(name, model_type) if key in stored), "") for name in base}
    weights = dict(stored)
    for name in changed:
        update, is_transposed = trained[name] - base[name], model_type == "gpt2" and ".c_" in name
        update = update.T if is_transposed else mx.moveaxis(update, -1, 1) if update.ndim > 2 else update
        if not keys[name] or update.shape != stored[keys[name]].shape:
            return None
        weights[keys[name]] = stored[keys[name]].astype(mx.float32) + update
    # A norm that is shifted as it loads is rounded in its stored type, so in another type it would load otherwise.
    vectors = [name for name in base.keys() - set(changed) if keys[name] and base[name].ndim == 1]
    kept = {keys[name] for name in vectors if not may_round(name) or not mx.array_equal(base[name], stored[keys[name]])}
    return {
        name: each.astype(dtype) if mx.issubdtype(each.dtype, mx.floating) and name not in kept else each
        for name, each in weights.items()
    }
