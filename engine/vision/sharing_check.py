"""Tries a vision model's passes before trusting them. mlx-vlm has hundreds of architectures, and adds more."""

from dataclasses import replace

import mlx.core as mx
from mlx import nn

from engine.errors import InputError
from engine.models.logprobs import token_logprobs
from engine.models.sharing_check import MODEL_ERRORS, check_gradient, why_too_far
from engine.vision.features import embed
from engine.vision.plain_path import plain_logits
from engine.vision.prompts import Features, PromptWithImages
from engine.vision.shared_prompt import SharedDecoder, prefill, shared_logits

_COPIES, _WIDTH = 2, 4


class Trial:
    """A prompt with an image beside a shorter one without, so that their lengths and positions differ."""

    def __init__(self, network: nn.Module, probe: PromptWithImages, tokens: list[int]) -> None:
        self._network, self._probe = network, probe
        tokens = (tokens * _COPIES * _WIDTH)[: _COPIES * _WIDTH]
        self._targets_BT = mx.array(tokens).reshape(_COPIES, _WIDTH)
        try:
            words, self.pictured = embed(network, tokens), embed(network, probe)
            # Words stand in for the image, since a tower can take many seconds.
            stand_in_1TD = words.embeddings_1TD[:, mx.arange(self.pictured.embeddings_1TD.shape[1]) % len(tokens)]
            self._prompts: list[tuple[list[int], Features]] = [
                (probe, replace(self.pictured, embeddings_1TD=stand_in_1TD)),
                (tokens, words),
            ]
            plain_BTV = mx.concatenate([plain_logits(network, *each, self._targets_BT) for each in self._prompts])
            self._plain_BT = self._logprobs(plain_BTV)
            mx.eval(self._plain_BT)
        except MODEL_ERRORS as error:
            raise InputError(
                f"model.name: Tiller cannot train this architecture, whose plain forward pass failed: {error!s:.400}"
            ) from error
        self.vocabulary = plain_BTV.shape[-1]

    def why_prompts_cannot_be_shared(self) -> str | None:
        try:
            passes_BT = mx.stack([self._logprobs(self._shared()), self._logprobs(self._decoded())])
            difference = float(mx.abs(passes_BT - self._plain_BT).mean(axis=(1, 2)).max())
            check_gradient(self._network, self._shared)
        except MODEL_ERRORS as error:
            return f"{type(error).__name__}: {error}"
        return why_too_far(self._network, difference)

    def check_tower_gradient(self) -> None:
        try:
            check_gradient(self._network, lambda: embed(self._network, self._probe).embeddings_1TD)
        except MODEL_ERRORS as error:
            raise InputError(
                f"lora.vision: this model's vision tower has no gradient ({error!s:.300}). Set it to false."
            ) from error

    def _shared(self) -> mx.array:
        return mx.concatenate([shared_logits(self._network, *each, self._targets_BT) for each in self._prompts])

    def _decoded(self) -> mx.array:
        runs = [prefill(self._network, *each) for each in self._prompts]
        decoder = SharedDecoder(self._network, runs, _COPIES, _WIDTH)
        inputs_BT = mx.tile(self._targets_BT[:, :-1], (len(runs), 1))
        logits_BTV = mx.stack([decoder.first_logits(), *map(decoder.next_logits, inputs_BT.T)], axis=1)
        decoder.keep(mx.array([0]))
        return logits_BTV

    def _logprobs(self, logits_BTV: mx.array) -> mx.array:
        return token_logprobs(logits_BTV, mx.tile(self._targets_BT, (len(self._prompts), 1)), 1.0)
