"""Loads an mlx-vlm model, makes its language side, its vision side or both trainable, and runs its passes."""

import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.utils import dequantize_model
from mlx_vlm.trainer.peft.utils import apply_lora_layers, get_peft_model
from mlx_vlm.utils import get_model_and_args, load_config, load_model, update_module_configs

from engine.core.errors import InputError
from engine.core.randomness import derive_seed
from engine.models.backend import MODEL_ERRORS, Backend, FastPaths, unloadable
from engine.models.passes.array_trees import copied, floats_in
from engine.models.passes.decoding import Decoder, RowCache
from engine.models.passes.output_head import OutputHead
from engine.models.passes.shared_prompt import CommonPrefix, merged, padded, spread
from engine.models.probe import check_gradient
from engine.models.vision.chat import VisionChat, changed_settings
from engine.models.vision.features import FeatureCache, Features, embed, tower_size
from engine.models.vision.passes import (
    Prefill,
    forward,
    joined_positions,
    logits_after,
    plain_decoder,
    plain_logits,
    prefill,
    run_language_model,
)
from engine.models.weights.adapters import ADAPTER_WEIGHTS, apply_adapter, check_adapter_is_as_chosen, chosen_layers
from engine.models.weights.names import LANGUAGE, Config, is_language
from engine.models.weights.peft import adapter_config
from engine.models.weights.precision import set_precision
from engine.settings import ModelSettings, Settings
from engine.tokens.micro_batch import LEAST_WIDTH, MicroBatch
from engine.tokens.prompt import Prompt

# Finite, so that no sum over the vocabulary meets a NaN.
_IMPOSSIBLE = -1e9
_NEITHER_SIDE = re.compile("audio|sound|speech|talker|code2wav")


class VisionBackend(Backend):
    library = "mlx-vlm"
    # Its prompts run one by one anyway, and a tower's backward pass is large enough alone.
    prompts_per_pass = 1
    tower_size = staticmethod(tower_size)
    # In a probe's copy, the features of every image. Words stand in for it, since a tower can take many seconds.
    stand_in: Features | None = None

    def __init__(self, network: nn.Module, chat: VisionChat, settings: Settings, trains: bool) -> None:
        super().__init__(network, chat, settings, trains)
        self._processor, self.sample_prompt, lora = chat.processor, chat.probe, settings.lora
        try:
            pictured = embed(network, chat.probe)
            vocabulary = plain_logits(network, chat.probe, pictured, mx.array([self.sample_tokens[:3]])).shape[-1]
        except MODEL_ERRORS as error:
            raise InputError(
                f"model.name: Tiller cannot train this architecture, whose plain forward pass failed: {error!s:.400}"
            ) from error
        if lora.vision:
            _require_tower_gradient(network, chat.probe)
        banned = mx.array([token for token in chat.image_tokens if 0 <= token < vocabulary], mx.int32)
        self._penalty_V = mx.zeros(vocabulary).at[banned].add(_IMPOSSIBLE)
        mx.eval(self._penalty_V)
        words_train = trains and not lora.rank and lora.language
        words_can_be_replaced = (
            pictured.embeddings_1TD.shape[1] == len(chat.probe) and "per_layer_inputs" not in pictured.arguments
        )
        self._features_change = lora.vision or (words_train and not words_can_be_replaced)
        self.feature_cache = FeatureCache(network, words_train and not self._features_change)
        self.configure(settings)

    @staticmethod
    def build_network(config: Config, folder: Path | None = None, trust_remote_code: bool = False) -> nn.Module:
        config = load_config(folder) if folder else copy.deepcopy(config)
        module, _ = get_model_and_args(config, model_path=folder, trust_remote_code=trust_remote_code)
        config = {"text_config": config.get("llm_config", {}), "vision_config": {}, "audio_config": {}} | config
        parts = ["text", "vision", "perceiver", "projector", "audio"]
        arguments = update_module_configs(module.ModelConfig.from_dict(config), module, config, parts)
        network: nn.Module = module.Model(arguments)
        return network

    @staticmethod
    def load_network(folder: Path, settings: ModelSettings) -> tuple[nn.Module, Config]:
        try:
            network = load_model(folder, lazy=True, trust_remote_code=settings.trust_remote_code)
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, AttributeError, ImportError) as error:
            raise unloadable("mlx-vlm", settings, error) from error
        if not isinstance(network.get(LANGUAGE), nn.Module) or not hasattr(network, "get_input_embeddings"):
            raise InputError(f"model.name: {settings.name} is not a model that reads images and writes text.")
        if settings.type not in (None, (config := load_config(folder)).get("model_type")):
            raise InputError(f"model.type: mlx-vlm loads {settings.name} only as its config's own type. Unset it.")
        return network, set_precision(network, config, settings)

    @staticmethod
    def load_chat(folder: Path, network: nn.Module, config: Config, settings: Settings) -> VisionChat:
        return VisionChat(folder, network.config, settings)

    @staticmethod
    def start_from_adapter(network: nn.Module, settings: Settings) -> Config:
        return apply_adapter(network, settings, _apply_whole_adapter, has_full_names=True)

    @staticmethod
    def make_trainable(network: nn.Module, settings: Settings) -> Config:
        lora, fine_tune_type = settings.lora, VisionBackend.start_from_adapter(network, settings).get("fine_tune_type")
        if lora.rank:
            config = _add_adapters(network, settings, fine_tune_type or "lora")
        else:
            config = {"fine_tune_type": "full"}
            dequantize_model(network)  # Packed integers have no gradient.
        network.freeze()
        for name, module in network.named_modules():
            if not lora.rank and _trains(name, settings):
                module.unfreeze(recurse=False)
            elif "lora_a" in module and _trains(name, settings):
                module.unfreeze(recurse=False, keys=list(ADAPTER_WEIGHTS))
        return config

    @staticmethod
    def lacking_paths(network: nn.Module) -> set[str]:
        return {"common_prefix", "packing"}

    @staticmethod
    def logits(network: nn.Module, prompt: Prompt) -> mx.array:
        logits_1TV: mx.array = run_language_model(network, prompt, embed(network, prompt)).logits
        return logits_1TV

    def for_probe(self, network: nn.Module) -> tuple[Self, list[Prompt]]:
        """A prompt with an image beside one without, so that their positions differ too."""
        tried, text = copy.copy(self), Prompt((self.sample_tokens * 8)[:8])
        pictured, words_1TD = embed(self.network, self.sample_prompt), embed(network, text).embeddings_1TD
        places_T = mx.arange(pictured.embeddings_1TD.shape[1]) % len(text)
        tried.network, tried.output_head = network, OutputHead(network)
        tried.stand_in = replace(pictured, embeddings_1TD=words_1TD[:, places_T])
        return tried, [self.sample_prompt, text]

    def prefill(self, prompt: Prompt, common: CommonPrefix | None = None) -> Prefill:
        with self.output_head.bypassed():
            return prefill(self.network, prompt, self._features(prompt))

    def outputs(self, batch: MicroBatch, paths: FastPaths) -> mx.array:
        """A prompt with images can only be run whole, even where training reaches back into it."""
        network, targets_BT, rows = self.network, padded(batch.targets, LEAST_WIDTH), []
        if batch.prefix:
            return logits_after(network, batch.prefix, targets_BT)
        of_groups, width = mx.split(targets_BT, len(batch.groups)), targets_BT.shape[1]
        for group, shared, own_BT in zip(batch.groups, batch.shared_tokens, of_groups, strict=True):
            prompt = group[0].prompt if group[0].prompt.image_inputs else Prompt(shared)
            features, reach = self._features(prompt), len(prompt) - len(shared)
            written_BT = mx.pad(own_BT[:, reach:], [(0, 0), (0, max(0, reach + LEAST_WIDTH - width))])
            if paths.prompt_sharing:
                logits_BTV = logits_after(network, prefill(network, prompt, features, reach=reach), written_BT)
            else:
                logits_BTV = plain_logits(network, prompt, features, written_BT, reach)
            rows.append(logits_BTV[:, :width])
        return mx.concatenate(rows)

    def decoders(
        self,
        prompts: list[Prompt],
        copies: int,
        between_prompts: Callable[[], None],
        room: int,
        paths: FastPaths,
        common: CommonPrefix | None = None,
    ) -> Iterator[Decoder]:
        prefixes = {}
        for prompt in prompts:
            between_prompts()
            if paths.prompt_sharing:
                prefixes[prompt] = self.prefill(prompt)
                mx.eval(floats_in(prefixes[prompt]))
            else:
                features = self._features(prompt)
                yield from (plain_decoder(self.network, prompt, features, room) for _ in range(copies))
        if prefixes:
            runs = [prefixes[prompt] for prompt in prompts]
            yield Decoder(
                partial(forward, self.network),
                spread(merged([copied(run.cache) for run in runs], room), copies, room, paths.shared_cache),
                mx.repeat(mx.concatenate([self.output_head(run.logits_1TV)[:, -1] for run in runs]), copies, axis=0),
                joined_positions([run.position for run in runs for _ in range(copies)]),
                prefixes={prompt: partial(copied, prefix) for prompt, prefix in prefixes.items()},
            )

    def resumed(self, rows: list[RowCache], unread: list[list[int]], room: int) -> Decoder:
        """Rows with equally many tokens to read share a pass, so that none is padded."""

        def after(own: list[RowCache], tokens: list[list[int]], room: int) -> Decoder:
            cache, positions = merged([row.cache for row in own], room), joined_positions([row.position for row in own])
            return Decoder.after(partial(forward, self.network), cache, mx.array(tokens), positions)

        rows = list(rows)
        for length in set(map(len, unread)) - {1}:
            places = [place for place, tokens in enumerate(unread) if len(tokens) == length]
            decoder = after([rows[place] for place in places], [unread[place][:-1] for place in places], room=1)
            for row, place in enumerate(places):
                rows[place] = decoder.extract(row)
        return after(rows, [tokens[-1:] for tokens in unread], room)

    def allowed(self, logits: mx.array) -> mx.array:
        return logits.astype(mx.float32) + self._penalty_V

    def configure(self, settings: Settings) -> None:
        self.feature_cache.limit_to(settings.train.image_cache_mb * 10**6)

    def forget_images(self) -> None:
        self.feature_cache.clear()

    def image_settings(self, settings: Settings) -> tuple[Config, Config]:
        return changed_settings(self._processor, settings.data)

    def _features(self, prompt: Prompt) -> Features:
        """The reference's tower never changes, even where the policy's trains."""
        if prompt.image_inputs and self.stand_in:
            return self.stand_in
        if prompt.image_inputs and (self.is_reference or not self._features_change):
            return self.feature_cache.features_of(prompt)
        return embed(self.network, prompt)


def _trains(name: str, settings: Settings) -> bool:
    if is_language(name):
        return settings.lora.language
    return settings.lora.vision and not _NEITHER_SIDE.search(name.partition(".")[0])


def _add_adapters(network: nn.Module, settings: Settings, fine_tune_type: str) -> Config:
    """To each side that trains and has none yet. Returns the config that rebuilds them all."""
    lora = settings.lora
    adapted_sides = {is_language(name) for name, module in network.named_modules() if "lora_a" in module}
    # An output head and embeddings are left out, as they are for text models.
    fresh = sorted(
        name
        for name, module in chosen_layers(network, lora).items()
        if isinstance(module, nn.Linear | nn.QuantizedLinear)
        and _trains(name, settings)
        and is_language(name) not in adapted_sides
    )
    if fresh:
        mx.random.seed(derive_seed(settings.seed, "lora"))
        is_dora = fine_tune_type == "dora"
        get_peft_model(network, fresh, lora.rank, lora.alpha, dropout=0.0, verbose=False, use_dora=is_dora)
    if settings.model.adapter:
        check_adapter_is_as_chosen(network, lora)
    keys = sorted(name for name, module in network.named_modules() if "lora_a" in module)
    if lora.vision and all(map(is_language, keys)):
        raise InputError(f"lora.vision: {settings.model.name} has no vision layer to adapt. Set it to false.")
    return adapter_config(lora, -1, keys, fine_tune_type)


def _apply_whole_adapter(network: nn.Module, folder: str) -> None:
    """mlx-vlm passes over weights that match nothing, without a word."""
    apply_lora_layers(network, folder)
    stored = mx.load(f"{folder}/adapters.safetensors")
    if unmatched := sorted(set(map(str, stored)) - set(dict(tree_flatten(network.parameters())))):
        raise InputError(f"model.adapter: {folder} does not fit this model, which has no {unmatched[0]}.")


def _require_tower_gradient(network: nn.Module, prompt: Prompt) -> None:
    try:
        check_gradient(network, lambda: embed(network, prompt).embeddings_1TD)
    except MODEL_ERRORS as error:
        raise InputError(
            f"lora.vision: this model's vision tower has no gradient ({error!s:.300}). Set it to false."
        ) from error
