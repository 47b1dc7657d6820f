"""Loads an mlx-lm model, makes the right part of it trainable, and runs its passes."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

import mlx.core as mx
from mlx import nn
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import dequantize_model, load_model

from engine.core.errors import InputError
from engine.core.randomness import derive_seed
from engine.host.device import attention_span_tokens
from engine.host.internals import text_model_classes
from engine.models.backend import Backend, FastPaths, unloadable
from engine.models.passes.attention import custom_attention
from engine.models.passes.decoding import Decoder, RowCache
from engine.models.passes.output_head import OutputHead
from engine.models.passes.packing import has_only_attention, of_targets, packed_outputs
from engine.models.passes.shared_prompt import (
    Cache,
    CommonPrefix,
    continued,
    merged,
    one_row,
    padded,
    prefill,
    read_into,
    spread,
)
from engine.models.probe import COMMON_TOKENS
from engine.models.weights.adapters import apply_adapter, check_adapter_is_as_chosen, chosen_layers
from engine.models.weights.names import Config
from engine.models.weights.peft import adapter_config
from engine.models.weights.precision import set_precision
from engine.settings import ModelSettings, Settings
from engine.tokens.chat import Chat
from engine.tokens.micro_batch import LEAST_WIDTH, MicroBatch
from engine.tokens.prompt import Prompt

# Short, so that a sequence crosses spans and a span holds several sequences.
_PROBED_SPAN_TOKENS = 5


class TextBackend(Backend):
    library = "mlx-lm"
    # How many queries of a packed row attend at once, if that is not left to the device.
    span_tokens: int | None = None

    @staticmethod
    def build_network(config: Config, folder: Path | None = None, trust_remote_code: bool = False) -> nn.Module:
        if config.get("model_file"):  # mlx-lm imports a model's own code only while it loads the weights.
            from mlx_vlm.utils import get_model_and_args

            module, _ = get_model_and_args(config, model_path=folder, trust_remote_code=trust_remote_code)
            model_class, arguments = module.Model, module.ModelArgs
        else:
            model_class, arguments = text_model_classes(config)
        network: nn.Module = model_class(arguments.from_dict(config))
        return network

    @staticmethod
    def load_network(folder: Path, settings: ModelSettings, **options: Any) -> tuple[nn.Module, Config]:
        options |= {"model_config": {"model_type": settings.type}} if settings.type else {}
        try:
            network, config = load_model(folder, lazy=True, trust_remote_code=settings.trust_remote_code, **options)
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            raise unloadable("mlx-lm", settings, error) from error
        return network, set_precision(network, config, settings)

    @staticmethod
    def load_chat(folder: Path, network: nn.Module, config: Config, settings: Settings) -> Chat:
        return Chat(folder, config, settings)

    @staticmethod
    def start_from_adapter(network: nn.Module, settings: Settings) -> Config:
        return apply_adapter(network, settings, load_adapters)

    @staticmethod
    def make_trainable(network: nn.Module, settings: Settings) -> Config:
        lora = settings.lora
        if lora.vision:
            raise InputError(f"lora.vision: {settings.model.name} loads as a text model. Set it to false.")
        if lora.rank:
            network.freeze()
        config = TextBackend.start_from_adapter(network, settings)
        if not lora.rank:
            dequantize_model(network)  # Packed integers have no gradient.
        elif settings.model.adapter:
            check_adapter_is_as_chosen(network, lora)
        else:
            chosen = set(map(id, chosen_layers(network, lora).values()))
            inner = (pair for block in network.layers for pair in block.named_modules())
            keys = sorted({name for name, module in inner if id(module) in chosen}) if lora.target_modules else None
            config = adapter_config(lora, lora.layers or len(network.layers), keys)
            mx.random.seed(derive_seed(settings.seed, "lora"))
            linear_to_lora_layers(network, config["num_layers"], config["lora_parameters"])
        return config or {"fine_tune_type": "full"}

    @staticmethod
    def lacking_paths(network: nn.Module) -> set[str]:
        return set() if has_only_attention(network) else {"packing"}

    @staticmethod
    def logits(network: nn.Module, prompt: Prompt) -> mx.array:
        logits_1TV: mx.array = network(mx.array([prompt.token_ids]))
        return logits_1TV

    def for_probe(self, network: nn.Module) -> tuple[Self, list[Prompt]]:
        tried, tokens = copy.copy(self), self.sample_tokens * 14
        tried.network, tried.output_head, tried.span_tokens = network, OutputHead(network), _PROBED_SPAN_TOKENS
        return tried, [Prompt(tokens[:COMMON_TOKENS] + tokens[7:10]), Prompt(tokens[:14])]

    def prefill(self, prompt: Prompt, common: CommonPrefix | None = None) -> Cache:
        return prefill(self.network, [prompt.token_ids], common)

    @custom_attention()
    def outputs(self, batch: MicroBatch, paths: FastPaths) -> mx.array:
        if batch.is_packed and paths.packing:
            packing, span_tokens = batch.packing, self.span_tokens or attention_span_tokens(batch.tokens)
            return of_targets(packed_outputs(self.network, packing, span_tokens), packing)
        prompts, targets_BT = batch.shared_tokens, padded(batch.targets, LEAST_WIDTH)
        copies, width = len(targets_BT) // len(prompts), targets_BT.shape[1]
        if paths.prompt_sharing:
            prefix = batch.prefix if batch.is_piece and batch.prefix else prefill(self.network, prompts, batch.prefix)
            inputs_BT = mx.concatenate([_last_tokens(prompts, copies), targets_BT[:, :-1]], axis=1)
            return continued(self.network, inputs_BT, spread(prefix, copies, width, paths.shared_cache))
        rows = []
        for prompt, own_BT in zip(prompts, mx.split(targets_BT, len(prompts)), strict=True):
            rows.append(self.network(mx.concatenate([mx.array([prompt] * copies), own_BT[:, :-1]], axis=1))[:, -width:])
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
        network, tokens = self.network, [prompt.token_ids for prompt in prompts]
        if paths.prompt_sharing:
            cache = prefill(network, tokens, common)
            mx.eval([layer.state for layer in cache])
            decoder = Decoder.after(
                network, spread(cache, copies, room, paths.shared_cache), _last_tokens(tokens, copies)
            )
            decoder.prefixes = {prompt: partial(one_row, cache, row) for row, prompt in enumerate(prompts)}
            yield decoder
            return
        for prompt in tokens:
            between_prompts()
            decoder = Decoder.after(network, make_prompt_cache(network), mx.array([prompt] * copies))
            decoder.can_drop_rows = False
            yield decoder

    def resumed(self, rows: list[RowCache], unread: list[list[int]], room: int) -> Decoder:
        cache = merged([row.cache for row in rows], room)
        read_into(cache, [tokens[:-1] for tokens in unread], self.network)
        return Decoder.after(self.network, cache, _last_tokens(unread, 1))


def _last_tokens(rows: list[list[int]], copies: int) -> mx.array:
    """(B, 1), with that many of each row's."""
    return mx.array([row[-1:] for row in rows for _ in range(copies)])
