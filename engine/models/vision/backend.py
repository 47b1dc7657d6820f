"""Loads an mlx-vlm model, and runs its passes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_vlm.trainer.peft.utils import apply_lora_layers

from engine.models.passes.array_trees import copied, floats_in
from engine.models.passes.decoding import UNSHARED, Decoder, Sharing
from engine.models.passes.shared_prompt import Stem, padded
from engine.models.text.backend import TextBackend
from engine.models.vision import loading
from engine.models.vision.chat import VisionChat
from engine.models.vision.features import FeatureCache, Features, embed
from engine.models.vision.plain_path import PlainDecoder, plain_logits
from engine.models.vision.processor import changed_settings
from engine.models.vision.shared_prompt import (
    Prefill,
    SharedDecoder,
    logits_after,
    prefill,
    resumed,
    run_language_model,
    shared_logits,
)
from engine.models.vision.sharing_check import VisionTrial
from engine.models.vision.tower_size import tower_size
from engine.settings import Settings
from engine.tokens.micro_batch import LEAST_WIDTH, MicroBatch
from engine.tokens.prompt import Prompt

# Finite, so that no sum over the vocabulary meets a NaN.
_IMPOSSIBLE = -1e9


class VisionBackend(TextBackend):
    library = "mlx-vlm"
    # Its prompts run one by one anyway, and a tower's backward pass is large enough alone.
    prompts_per_pass = 1
    load_network = staticmethod(loading.load_network)  # type: ignore[assignment]
    start_from_adapter = staticmethod(loading.start_from_adapter)
    make_trainable = staticmethod(loading.make_trainable)
    tower_size = staticmethod(tower_size)
    resumed = staticmethod(resumed)
    chat: VisionChat

    def configure(self, settings: Settings) -> None:
        self.feature_cache.limit_to(settings.train.image_cache_mb * 10**6)

    def image_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return changed_settings(self.chat.processor, self.settings.data)

    @property
    def probe(self) -> Prompt:
        return self.chat.probe

    @staticmethod
    def apply_adapter(network: nn.Module, folder: Path) -> nn.Module:
        return apply_lora_layers(network, folder)

    @staticmethod
    def logits(network: nn.Module, prompt: Prompt) -> mx.array:
        logits_1TV: mx.array = run_language_model(network, prompt, embed(network, prompt)).logits
        return logits_1TV

    def prefill(self, prompt: Prompt, stem: Stem | None = None) -> Prefill:
        with self.output_head.bypassed():
            return prefill(self.network, prompt, self._features(prompt))

    def outputs(self, batch: MicroBatch) -> mx.array:
        """A prompt with images can only be run whole, even where training reaches back into it."""
        compute, targets_BT = shared_logits if self.shares_prompts else plain_logits, padded(batch.targets, LEAST_WIDTH)
        if batch.prefix:
            return logits_after(self.network, batch.prefix, targets_BT)
        rows = []
        for group, shared, own_BT in zip(
            batch.groups, batch.shared_tokens, mx.split(targets_BT, len(batch.groups)), strict=True
        ):
            prompt = group[0].prompt if group[0].prompt.image_inputs else Prompt(shared)
            reach = len(prompt) - len(shared)
            written_BT = mx.pad(own_BT[:, reach:], [(0, 0), (0, max(0, reach + LEAST_WIDTH - own_BT.shape[1]))])
            rows.append(compute(self.network, prompt, self._features(prompt), written_BT, reach)[:, : own_BT.shape[1]])
        return mx.concatenate(rows)

    def allowed(self, logits: mx.array) -> mx.array:
        return logits.astype(mx.float32) + self._penalty_V

    def decoders(
        self,
        prompts: list[Prompt],
        copies: int,
        room: int,
        between_prompts: Callable[[], None],
        sharing: Sharing = UNSHARED,
    ) -> Iterator[Decoder]:
        prefixes = {}
        for prompt in prompts:
            between_prompts()
            if self.shares_prompts:
                prefixes[prompt] = self.prefill(prompt)
                mx.eval(floats_in(prefixes[prompt]))
            else:
                features = self._features(prompt)
                yield from (PlainDecoder(self.network, prompt, features, room) for _ in range(copies))
        if prefixes:
            runs = [
                replace(copied(each), logits_1TV=self.output_head(each.logits_1TV))
                for each in map(prefixes.__getitem__, prompts)
            ]
            decoder = SharedDecoder(self.network, runs, copies, room, sharing.one_copy)
            decoder.prefixes = {prompt: partial(copied, prefix) for prompt, prefix in prefixes.items()}
            del runs
            yield decoder

    def _load_chat(self) -> VisionChat:
        return VisionChat(self.folder, self.network.config, self.settings)

    def _trial(self) -> VisionTrial:
        lora, probe = self.settings.lora, self.chat.probe
        trial = VisionTrial(self.network, probe, self.sample_tokens)
        if lora.vision:
            trial.check_tower_gradient()
        banned = mx.array([token for token in self.chat.image_tokens if 0 <= token < trial.vocabulary], mx.int32)
        self._penalty_V = mx.zeros(trial.vocabulary).at[banned].add(_IMPOSSIBLE)
        mx.eval(self._penalty_V)
        words_train = self.trains and not lora.rank and lora.language
        words_can_be_replaced = (
            trial.pictured.embeddings_1TD.shape[1] == len(probe) and "per_layer_inputs" not in trial.pictured.arguments
        )
        self._features_change = lora.vision or (words_train and not words_can_be_replaced)
        self.feature_cache = FeatureCache(self.network, words_train and not self._features_change)
        self.configure(self.settings)
        return trial

    def _features(self, prompt: Prompt) -> Features:
        """The reference's tower never changes, even where the policy's trains."""
        if prompt.image_inputs and (self.is_reference or not self._features_change):
            return self.feature_cache.features_of(prompt)
        return embed(self.network, prompt)
