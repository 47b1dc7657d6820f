"""A vision-language model as the policy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx_vlm.trainer.peft.utils import apply_lora_layers

from engine.models.array_trees import copied
from engine.models.costs import TowerSize
from engine.models.decoders import Decoder
from engine.models.loading import LoadedModel
from engine.models.logprobs import LEAST_WIDTH
from engine.models.policy import Policy, Weights
from engine.models.shared_prompt import padded
from engine.settings import Settings
from engine.vision.chat import VisionChat
from engine.vision.features import FeatureCache, embed
from engine.vision.loading import adapter_weights, load_network, load_trainable, load_untrained
from engine.vision.plain_path import PlainDecoder, plain_logits
from engine.vision.prompts import Features, PromptBeginning, PromptWithImages
from engine.vision.shared_prompt import Prefill, SharedDecoder, logits_after, prefill, run_language_model, shared_logits
from engine.vision.sharing_check import VisionTrial
from engine.vision.tower_size import tower_size

# Finite, so that no sum over the vocabulary meets a NaN.
_IMPOSSIBLE = -1e9


class VisionPolicy(Policy):
    library = "mlx-vlm"
    # Its prompts run one by one anyway, and a tower's backward pass is large enough alone.
    prompts_per_pass = 1
    chat: VisionChat
    _is_reference = False

    def configure(self, settings: Settings) -> None:
        super().configure(settings)
        self._limit_cache(settings)

    def read_prompt(self, prompt: list[int]) -> Prefill:
        with self.output_head.bypassed():
            return prefill(self.network, prompt, self._features(prompt))

    def _limit_cache(self, settings: Settings) -> None:
        self.feature_cache.limit_to(settings.train.image_cache_mb * 10**6)

    @staticmethod
    def size_of_tower(network: nn.Module, prompt: list[int]) -> TowerSize:
        return tower_size(network, prompt)

    @staticmethod
    def text_logits(network: nn.Module, tokens: list[int]) -> mx.array:
        logits_1TV: mx.array = run_language_model(network, tokens, embed(network, tokens)).logits
        return logits_1TV

    def _outputs(self, prompts: list[list[int]], completions: list[list[int]]) -> mx.array:
        compute, targets_BT = shared_logits if self.shares_prompts else plain_logits, padded(completions, LEAST_WIDTH)
        if self._given:
            return logits_after(self.network, self._given, targets_BT)
        rows = []
        for prompt, own_BT in zip(prompts, mx.split(targets_BT, len(prompts)), strict=True):
            whole = prompt.whole if isinstance(prompt, PromptBeginning) else prompt
            reach = len(whole) - len(prompt)
            written_BT = mx.pad(own_BT[:, reach:], [(0, 0), (0, max(0, reach + LEAST_WIDTH - own_BT.shape[1]))])
            logits_BTV = compute(self.network, whole, self._features(whole), written_BT, reach)
            rows.append(logits_BTV[:, : own_BT.shape[1]])
        return mx.concatenate(rows)

    def beginning(self, prompt: list[int], length: int) -> list[int]:
        if not isinstance(prompt, PromptWithImages):
            return prompt[:length]
        return prompt if length == len(prompt) else PromptBeginning(prompt, length)

    def allowed(self, logits: mx.array) -> mx.array:
        return super().allowed(logits.astype(mx.float32) + self._penalty_V)

    def decoders(
        self, prompts: list[list[int]], copies: int, room: int, between_prompts: Callable[[], None]
    ) -> Iterator[Decoder]:
        runs, self._sampled = [], {}
        for prompt in prompts:
            between_prompts()
            if self.shares_prompts:
                read = self.prompt_as_read(prompt)
                self._sampled[id(prompt)] = prompt, partial(copied, read)
                runs.append(replace(copied(read), logits_1TV=self.output_head(read.logits_1TV)))
            else:
                features = self._features(prompt)
                yield from (PlainDecoder(self.network, prompt, features, room) for _ in range(copies))
        if runs:
            decoder = SharedDecoder(self.network, runs, copies, room)
            runs.clear()
            yield decoder

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        self._is_reference = True
        try:
            with super().as_reference():
                yield
        finally:
            self._is_reference = False

    def adapter_weights(self) -> Weights:
        return adapter_weights(self.network)

    def load_base(self, adapter: Path | None = None) -> nn.Module:
        network = load_network(self.folder, self.settings.model)[0]
        return apply_lora_layers(network, adapter) if adapter else network

    def load_plainly(self, folder: Path) -> nn.Module:
        return load_network(folder, self.settings.model.model_copy(update={"dtype": "float32"}))[0]

    def probe_logits(self, network: nn.Module) -> mx.array:
        probe = self.chat.probe
        logits_1TV: mx.array = run_language_model(network, probe, embed(network, probe)).logits
        return logits_1TV[:, -16:]

    def _load_trainable(self) -> LoadedModel:
        return (load_trainable if self.trains else load_untrained)(self.folder, self.settings)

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
        self._limit_cache(self.settings)
        return trial

    def _features(self, prompt: list[int]) -> Features:
        """The reference's tower never changes, even where the policy's trains."""
        if isinstance(prompt, PromptWithImages) and (self._is_reference or not self._features_change):
            return self.feature_cache.features_of(prompt)
        return embed(self.network, prompt)
