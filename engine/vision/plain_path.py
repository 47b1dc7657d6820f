"""One completion at a time, as mlx-vlm generates and trains. It assumes nothing about caches or positions."""

from dataclasses import replace

import mlx.core as mx
from mlx import nn

from engine.models.decoders import Decoder
from engine.vision.features import embed
from engine.vision.prompts import Features, followed_by
from engine.vision.shared_prompt import prefill, run_language_model


def plain_logits(
    network: nn.Module, prompt: list[int], features: Features, targets_BT: mx.array, reach: int = 0
) -> mx.array:
    """(B, reach + T, V), from a whole sequence per completion."""
    rows = []
    for targets in targets_BT:
        written = [int(token) for token in targets[:-1]]
        sequence = followed_by(prompt, written)
        embeddings_1TD = mx.concatenate([features.embeddings_1TD, embed(network, written).embeddings_1TD], axis=1)
        # This gives the sequence's masks and positions. Its own embeddings go unused, so the tower stays idle.
        whole = replace(embed(network, sequence), embeddings_1TD=embeddings_1TD)
        rows.append(run_language_model(network, sequence, whole).logits[:, -reach - len(targets) :])
    return mx.concatenate(rows)


class PlainDecoder(Decoder):
    """The model keeps track of its own positions, so only one of these may be in use at a time."""

    def __init__(self, network: nn.Module, prompt: list[int], features: Features, room: int) -> None:
        self._run = prefill(network, prompt, features, room)
        super().__init__(network, self._run.cache, 1, can_drop_rows=False)

    def first_logits(self) -> mx.array:
        return self._run.logits_1TV[:, -1]

    def next_logits(self, tokens_B: mx.array) -> mx.array:
        output = self.network.language_model(tokens_B[:, None], cache=self.cache, **self._run.carried)
        logits_BV: mx.array = output.logits[:, -1]
        return logits_BV
