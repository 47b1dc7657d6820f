"""One completion at a time, as mlx-vlm generates and trains. It assumes nothing about caches or positions."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx import nn

from engine.models.passes.decoding import Decoder
from engine.models.vision.features import Features, embed, remembered, remind
from engine.models.vision.shared_prompt import prefill, run_language_model
from engine.tokens.prompt import Prompt


def plain_logits(
    network: nn.Module, prompt: Prompt, features: Features, targets_BT: mx.array, reach: int = 0
) -> mx.array:
    """(B, reach + T, V), from a whole sequence per completion."""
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


class PlainDecoder(Decoder):
    """The model keeps track of its own positions, and is reminded of them, since episodes take turns at it."""

    def __init__(self, network: nn.Module, prompt: Prompt, features: Features, room: int) -> None:
        self._run = prefill(network, prompt, features, room)
        self._remembered = remembered(network)
        super().__init__(network, self._run.cache, 1, can_drop_rows=False)

    def first_logits(self) -> mx.array:
        return self._run.logits_1TV[:, -1]

    def next_logits(self, tokens_B: mx.array) -> mx.array:
        remind(self.network, self._remembered)
        output = self.network.language_model(tokens_B[:, None], cache=self.cache, **self._run.carried)
        self._remembered = remembered(self.network)
        logits_BV: mx.array = output.logits[:, -1]
        return logits_BV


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
