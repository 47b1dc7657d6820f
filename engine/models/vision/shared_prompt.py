"""Runs a prompt and its images once for all of its completions. Axis letters: B completions, T tokens, V vocabulary.

Each prompt runs alone and unpadded, as mlx-vlm runs it, since only the model knows how to pad its own inputs.
"""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_vlm.models.cache import make_prompt_cache

from engine.host.internals import POSITION_IDS
from engine.models.passes.decoding import Decoder, Parked
from engine.models.passes.shared_cache import one_copy_attention
from engine.models.passes.shared_prompt import Cache, merged, spread
from engine.models.vision.features import Features, remembered, remind
from engine.tokens.micro_batch import LEAST_WIDTH
from engine.tokens.prompt import Prompt


@dataclass(frozen=True)
class Prefill:
    cache: Cache
    logits_1TV: mx.array
    # Where an image takes fewer positions than tokens: the next position, and how many axes one has.
    next_position: int | None
    position_axes: int
    # What a model that attends to the image, and does not embed it, needs at every token.
    carried: dict[str, Any]


def run_language_model(network: nn.Module, prompt: Prompt, features: Features, **options: Any) -> Any:
    arguments = {
        name: value for name, value in prompt.image_inputs.items() if name not in ("pixel_values", "attention_mask")
    }
    remind(network, features.remembered)
    arguments |= features.arguments | options
    # Gemma scales its embeddings in place, which must not reach the kept ones.
    return network.language_model(mx.array([prompt.token_ids]), inputs_embeds=features.embeddings_1TD[:], **arguments)


def prefill(network: nn.Module, prompt: Prompt, features: Features, room: int = 0, reach: int = 0) -> Prefill:
    """`room` is how many more tokens to reserve space for, and `reach` how many of its own to keep logits of."""
    cache = make_prompt_cache(network.language_model)
    for layer in cache:
        # mlx-vlm would reserve 256 tokens at a time, and the backward pass would carry all of it.
        layer.step = max(1, room)
    output = run_language_model(network, prompt, features, cache=cache, logits_to_keep=reach + 1)
    positions = features.arguments.get("position_ids", remembered(network)[POSITION_IDS])
    attended = getattr(output, "cross_attention_states", None)
    return Prefill(
        cache,
        output.logits[:, -reach - 1 :],
        None if positions is None else int(positions.max()) + 1,
        0 if positions is None or positions.ndim < 3 else positions.shape[0],
        {} if attended is None else {"cross_attention_states": attended},
    )


def shared_logits(
    network: nn.Module, prompt: Prompt, features: Features, targets_BT: mx.array, reach: int = 0
) -> mx.array:
    """(B, reach + T, V): the logits of the prompt's last `reach` tokens, and of each target."""
    return logits_after(network, prefill(network, prompt, features, reach=reach), targets_BT)


def logits_after(network: nn.Module, run: Prefill, targets_BT: mx.array) -> mx.array:
    copies, width = targets_BT.shape
    inputs_BT = targets_BT[:, : max(width - 1, LEAST_WIDTH)]
    starts_B = None if run.next_position is None else mx.full(copies, run.next_position)
    later_BTV = _continue(network, inputs_BT, spread(run.cache, copies, 1), starts_B, run.position_axes)[:, : width - 1]
    return mx.concatenate([mx.repeat(run.logits_1TV, copies, axis=0), later_BTV], axis=1)


class BatchDecoder(Decoder):
    """Rows with positions of their own."""

    def __init__(
        self, network: nn.Module, cache: Cache, first_BV: mx.array, positions_B: mx.array | None, axes: int
    ) -> None:
        super().__init__(network, cache, len(first_BV), can_drop_rows=True)
        self._first_BV, self._positions_B, self._axes = first_BV, positions_B, axes

    def first_logits(self) -> mx.array:
        return self._first_BV

    def next_logits(self, tokens_B: mx.array) -> mx.array:
        logits_BV = _continue(self.network, tokens_B[:, None], self.cache, self._positions_B, self._axes)[:, -1]
        self._positions_B = None if self._positions_B is None else self._positions_B + 1
        return logits_BV

    def keep(self, rows: mx.array) -> None:
        super().keep(rows)
        self._positions_B = None if self._positions_B is None else self._positions_B[rows]

    def park(self, row: int) -> Parked:
        return Parked(
            super().park(row).cache, None if self._positions_B is None else self._positions_B[row], self._axes
        )


class SharedDecoder(BatchDecoder):
    """Decodes `copies` completions of each prefilled prompt as one batch."""

    def __init__(self, network: nn.Module, runs: list[Prefill], copies: int, room: int, one_copy: bool = False) -> None:
        cache = spread(merged([run.cache for run in runs], room), copies, room, one_copy)
        first_BV = mx.repeat(mx.concatenate([run.logits_1TV[:, -1] for run in runs]), copies, axis=0)
        starts = [run.next_position for run in runs if run.next_position is not None]
        positions_B = mx.repeat(mx.array(starts), copies) if starts else None
        super().__init__(network, cache, first_BV, positions_B, max(run.position_axes for run in runs))


def resumed(network: nn.Module, rows: list[Parked], unread: list[list[int]], room: int) -> Decoder:
    """One batch of parked rows. Those with equally many tokens to read share a pass, so that none is padded."""
    axes, rows = max(row.position_axes for row in rows), list(rows)
    for length in {len(tokens) - 1 for tokens in unread} - {0}:
        places = [place for place, tokens in enumerate(unread) if len(tokens) - 1 == length]
        cache, starts_B = _joined([rows[place] for place in places], room=1)
        _continue(network, mx.array([unread[place][:-1] for place in places]), cache, starts_B, axes)
        for row, place in enumerate(places):
            position = None if starts_B is None else starts_B[row] + length
            rows[place] = Parked([layer.extract(row) for layer in cache], position)
    cache, starts_B = _joined(rows, room)
    first_BV = _continue(network, mx.array([tokens[-1:] for tokens in unread]), cache, starts_B, axes)[:, -1]
    return BatchDecoder(network, cache, first_BV, None if starts_B is None else starts_B + 1, axes)


def _joined(rows: list[Parked], room: int) -> tuple[Cache, mx.array | None]:
    starts = [row.position for row in rows if row.position is not None]
    return merged([row.cache for row in rows], room), mx.stack(starts) if starts else None


def _continue(network: nn.Module, inputs_BT: mx.array, cache: Cache, starts_B: mx.array | None, axes: int) -> mx.array:
    arguments = {}
    if starts_B is not None:
        positions_BT = starts_B[:, None] + mx.arange(inputs_BT.shape[1])
        arguments["position_ids"] = mx.broadcast_to(positions_BT, (axes, *inputs_BT.shape)) if axes else positions_BT
    with one_copy_attention():
        logits_BTV: mx.array = network.language_model(inputs_BT, cache=cache, **arguments).logits
    return logits_BTV
