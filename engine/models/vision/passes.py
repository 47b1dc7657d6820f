"""A vision model's passes, with its prompt shared and without. Axis letters: B completions, T tokens, V vocabulary.

Each prompt runs alone and unpadded, as mlx-vlm runs it, since only the model knows how to pad its own inputs.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_vlm.models.cache import make_prompt_cache

from engine.host.internals import POSITION_IDS
from engine.models.passes.attention import custom_attention
from engine.models.passes.decoding import Decoder
from engine.models.passes.shared_prompt import Cache, continued, spread
from engine.models.vision.features import Features, embed, remembered, remind
from engine.tokens.micro_batch import LEAST_WIDTH
from engine.tokens.prompt import Prompt


@dataclass(frozen=True)
class Prefill:
    cache: Cache
    logits_1TV: mx.array
    # The next token's, where an image takes fewer positions than tokens.
    position: mx.array | None
    # What a model that attends to the image, and does not embed it, needs at every token.
    carried: dict[str, Any]


@custom_attention()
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
        None if positions is None else mx.full((*positions.shape[:-2], 1), int(positions.max()) + 1),
        {} if attended is None else {"cross_attention_states": attended},
    )


@custom_attention()
def forward(network: nn.Module, inputs_BT: mx.array, **named: Any) -> mx.array:
    logits_BTV: mx.array = network.language_model(inputs_BT, **named).logits
    return logits_BTV


def logits_after(network: nn.Module, run: Prefill, targets_BT: mx.array) -> mx.array:
    """(B, reach + T, V): the logits of the prompt's last tokens, and of each target."""
    copies, width = targets_BT.shape
    inputs_BT, positions = targets_BT[:, : max(width - 1, LEAST_WIDTH)], joined_positions([run.position] * copies)
    later_BTV = continued(partial(forward, network), inputs_BT, spread(run.cache, copies, 1), positions)
    return mx.concatenate([mx.repeat(run.logits_1TV, copies, axis=0), later_BTV[:, : width - 1]], axis=1)


def joined_positions(of_rows: list[mx.array | None]) -> mx.array | None:
    """A prompt with no image may have one axis, beside one that has several."""
    known = [each for each in of_rows if each is not None]
    return mx.concatenate(list(mx.broadcast_arrays(*known)), axis=-1) if known else None


def plain_logits(
    network: nn.Module, prompt: Prompt, features: Features, targets_BT: mx.array, reach: int = 0
) -> mx.array:
    """(B, reach + T, V), from a whole sequence per completion. It assumes nothing about caches or positions."""
    rows = []
    for targets in targets_BT:
        written = [int(token) for token in targets[:-1]]
        sequence = _followed_by(prompt, written)
        embeddings_1TD = mx.concatenate(
            [features.embeddings_1TD, embed(network, Prompt(written)).embeddings_1TD], axis=1
        )
        # This gives the sequence's masks and positions. Its own embeddings go unused, so the tower stays idle.
        whole = replace(embed(network, sequence), embeddings_1TD=embeddings_1TD)
        rows.append(run_language_model(network, sequence, whole).logits[:, -reach - len(targets) :])
    return mx.concatenate(rows)


def plain_decoder(network: nn.Module, prompt: Prompt, features: Features, room: int) -> Decoder:
    """The model keeps track of its own positions, and is reminded of them, since episodes take turns at it."""
    run = prefill(network, prompt, features, room)
    positions = remembered(network)

    def reminded(inputs_1T: mx.array, cache: Cache) -> mx.array:
        remind(network, positions)
        logits_1TV = forward(network, inputs_1T, cache=cache, **run.carried)
        positions.update(remembered(network))
        return logits_1TV

    return Decoder(reminded, run.cache, run.logits_1TV[:, -1], can_drop_rows=False)


def _followed_by(prompt: Prompt, tokens: list[int]) -> Prompt:
    """Masks and token types go on as they are at the prompt's last token."""

    def longer(name: str, value: Any) -> Any:
        is_per_token = ("mask" in name or "type_ids" in name) and "pixel" not in name
        if not (is_per_token and isinstance(value, mx.array) and len(prompt) in value.shape[:2]):
            return value
        axis = min(1, value.ndim - 1)
        return mx.concatenate([value, mx.take(value, mx.array([len(prompt) - 1] * len(tokens)), axis)], axis)

    return Prompt(
        prompt.token_ids + tokens, image_inputs={name: longer(name, each) for name, each in prompt.image_inputs.items()}
    )
