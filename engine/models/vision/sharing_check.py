"""Tries a vision model's passes before trusting them. mlx-vlm has hundreds of architectures, and adds more."""

from dataclasses import replace

import mlx.core as mx
from mlx import nn

from engine.core.errors import InputError
from engine.models.passes.logprobs import token_logprobs
from engine.models.text.sharing_check import MODEL_ERRORS, check_gradient, require_gradient, why_passes_disagree
from engine.models.vision.features import Features, embed
from engine.models.vision.plain_path import PlainDecoder, plain_logits
from engine.models.vision.shared_prompt import SharedDecoder, prefill, shared_logits
from engine.tokens.prompt import Prompt

_COPIES, _WIDTH = 2, 4


class VisionTrial:
    """A prompt with an image beside a shorter one without, so that their lengths and positions differ."""

    def __init__(self, network: nn.Module, probe: Prompt, tokens: list[int]) -> None:
        self._network, self._probe = network, probe
        self._tokens = (tokens * _COPIES * _WIDTH)[: _COPIES * _WIDTH]
        self._targets_BT = mx.array(self._tokens).reshape(_COPIES, _WIDTH)
        try:
            self.pictured = embed(network, probe)
            self.vocabulary = self._plain(network).shape[-1]
        except MODEL_ERRORS as error:
            raise InputError(
                f"model.name: Tiller cannot train this architecture, whose plain forward pass failed: {error!s:.400}"
            ) from error

    def why_prompts_cannot_be_shared(self) -> str | None:
        def difference(network: nn.Module) -> float:
            passes_2BT = mx.stack([self._logprobs(self._shared(network)), self._logprobs(self._decoded(network))])
            return float(mx.abs(passes_2BT - self._logprobs(self._plain(network))).mean(axis=(1, 2)).max())

        return why_passes_disagree(self._network, difference, lambda: self._shared(self._network))

    def why_plain_sampling_is_wrong(self) -> str | None:
        def difference(network: nn.Module) -> float:
            pictured, targets_1T = self._prompts(network)[0], self._targets_BT[:1]
            decoder = PlainDecoder(network, *pictured, _WIDTH)
            decoded_1TV = mx.stack([decoder.first_logits(), *map(decoder.next_logits, targets_1T.T[:-1])], axis=1)
            both = (decoded_1TV, plain_logits(network, *pictured, targets_1T))
            return float(mx.abs(mx.subtract(*(token_logprobs(each, targets_1T, 1.0) for each in both))).mean())

        return why_passes_disagree(self._network, difference)

    def decoder(self, network: nn.Module, one_copy: bool = False) -> SharedDecoder:
        return SharedDecoder(
            network, [prefill(network, *each) for each in self._prompts(network)], _COPIES, _WIDTH, one_copy
        )

    def require_gradient(self) -> None:
        require_gradient(self._network, lambda: self._plain(self._network))

    def check_tower_gradient(self) -> None:
        try:
            check_gradient(self._network, lambda: embed(self._network, self._probe).embeddings_1TD)
        except MODEL_ERRORS as error:
            raise InputError(
                f"lora.vision: this model's vision tower has no gradient ({error!s:.300}). Set it to false."
            ) from error

    def _prompts(self, network: nn.Module) -> list[tuple[Prompt, Features]]:
        """Words stand in for the image, since a tower can take many seconds."""
        words = embed(network, text := Prompt(self._tokens))
        stand_in_1TD = words.embeddings_1TD[:, mx.arange(self.pictured.embeddings_1TD.shape[1]) % len(self._tokens)]
        return [(self._probe, replace(self.pictured, embeddings_1TD=stand_in_1TD)), (text, words)]

    def _plain(self, network: nn.Module) -> mx.array:
        return mx.concatenate([plain_logits(network, *each, self._targets_BT) for each in self._prompts(network)])

    def _shared(self, network: nn.Module) -> mx.array:
        return mx.concatenate([shared_logits(network, *each, self._targets_BT) for each in self._prompts(network)])

    def _decoded(self, network: nn.Module) -> mx.array:
        decoder = self.decoder(network)
        inputs_BT = mx.tile(self._targets_BT[:, :-1], (decoder.rows // _COPIES, 1))
        logits_BTV = mx.stack([decoder.first_logits(), *map(decoder.next_logits, inputs_BT.T)], axis=1)
        decoder.keep(mx.array([0]))
        return logits_BTV

    def _logprobs(self, logits_BTV: mx.array) -> mx.array:
        return token_logprobs(logits_BTV, mx.tile(self._targets_BT, (2, 1)), 1.0)
