"""Loads an mlx-lm model, and runs its passes."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import load_adapters

from engine.core.control import Control
from engine.core.events import Notice
from engine.host.device import attention_span_tokens
from engine.models.memory.costs import TowerSize
from engine.models.passes.common_prefix import KeptStems, common_stem
from engine.models.passes.decoding import UNSHARED, Decoder, Sharing, TextDecoder, resumed
from engine.models.passes.logprobs import plain_logits, shared_prompt_logits
from engine.models.passes.output_head import find_output_head
from engine.models.passes.packing import of_targets, packed_outputs
from engine.models.passes.shared_prompt import Stem, one_row, padded, prefill, spread
from engine.models.text import loading
from engine.models.text.packing_check import may_pack, why_rows_cannot_be_packed
from engine.models.text.resuming_check import why_turns_cannot_be_batched
from engine.models.text.sharing_check import Trial
from engine.settings import Settings
from engine.tokens.chat import Chat
from engine.tokens.micro_batch import LEAST_WIDTH, MicroBatch
from engine.tokens.prompt import Prompt


class TextBackend:
    library = "mlx-lm"
    prompts_per_pass: int | None = None
    load_network = staticmethod(loading.load_network)
    start_from_adapter = staticmethod(loading.start_from_adapter)
    make_trainable = staticmethod(loading.make_trainable)
    resumed = staticmethod(resumed)

    def __init__(self, folder: Path, settings: Settings, control: Control, trains: bool) -> None:
        self.folder, self.settings, self.trains = folder, settings, trains
        # Whether the network has, for now, the weights that the run began with.
        self.is_reference = False
        self.network, self.config, self.adapter_config = self.load()
        self.chat, self._stems = self._load_chat(), KeptStems(self.network)
        control.poll()
        self.sample_tokens = self.chat.encode("12+34= One, two, three, four, five, six, seven.").token_ids[-16:]
        self.shares_prompts = self._can_share_prompts(control)
        self.packs_rows = self._can_pack_rows()
        self.output_head = find_output_head(
            self.network, partial(self.logits, prompt=Prompt(self.sample_tokens[:LEAST_WIDTH]))
        )

    def load(self) -> tuple[nn.Module, dict[str, Any], dict[str, Any]]:
        """The network as the run begins with it, its config, and the config of its adapter."""
        network, config = self.load_network(self.folder, self.settings.model)
        if self.trains:
            adapter_config = self.make_trainable(network, self.settings)
        else:
            adapter_config = self.start_from_adapter(network, self.settings)
            network.freeze()
        network.apply_to_modules(loading.disable_dropout)  # Training must score the very policy that sampled.
        mx.eval(network.eval().parameters())
        return network, config, adapter_config

    def configure(self, settings: Settings) -> None:
        """Take up changed live settings."""

    def image_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What the run changed in the configs of the image processor and of the processor."""
        return {}, {}

    @property
    def probe(self) -> Prompt:
        """A fixed input that reaches every part of the model."""
        return Prompt(self.sample_tokens)

    @staticmethod
    def apply_adapter(network: nn.Module, folder: Path) -> nn.Module:
        return load_adapters(network, str(folder))

    @staticmethod
    def logits(network: nn.Module, prompt: Prompt) -> mx.array:
        """(1, T, V), from one plain pass of any network of this library."""
        logits_1TV: mx.array = network(mx.array([prompt.token_ids]))
        return logits_1TV

    @staticmethod
    def tower_size(network: nn.Module, prompt: Prompt) -> TowerSize:
        return TowerSize()

    def prefill(self, prompt: Prompt, stem: Stem | None = None) -> Any:
        """The prefix that its completions continue, not yet evaluated. Only where prompts are shared."""
        return prefill(self.network, [prompt.token_ids], stem)

    def outputs(self, batch: MicroBatch) -> mx.array:
        """The model's output for each target: (B, T, V), or hidden states while the output head is bypassed."""
        if batch.is_packed and self.packs_rows:
            packing = batch.packing
            return of_targets(packed_outputs(self.network, packing, attention_span_tokens(batch.tokens)), packing)
        targets_BT = padded(batch.targets, LEAST_WIDTH)
        if self.shares_prompts:
            prefix = batch.prefix or prefill(self.network, batch.shared_tokens, batch.stem)
            return shared_prompt_logits(self.network, batch.shared_tokens, targets_BT, prefix, batch.one_copy)
        return plain_logits(self.network, batch.shared_tokens, targets_BT)

    def allowed(self, logits: mx.array) -> mx.array:
        """With the tokens that a completion may not hold made impossible."""
        return logits

    def decoders(
        self,
        prompts: list[Prompt],
        copies: int,
        room: int,
        between_prompts: Callable[[], None],
        sharing: Sharing = UNSHARED,
    ) -> Iterator[Decoder]:
        """Batches that hold `copies` rows of each prompt, in order. Finish one before taking the next."""
        if self.shares_prompts:
            cache = prefill(self.network, [prompt.token_ids for prompt in prompts], sharing.stem)
            mx.eval([layer.state for layer in cache])
            last_B1 = mx.repeat(mx.array([prompt.token_ids[-1:] for prompt in prompts]), copies, axis=0)
            decoder = TextDecoder(
                self.network, spread(cache, copies, room, sharing.one_copy), last_B1, can_drop_rows=True
            )
            decoder.prefixes = {prompt: partial(one_row, cache, row) for row, prompt in enumerate(prompts)}
            yield decoder
            return
        for prompt in prompts:
            between_prompts()
            unread_BT = mx.array([prompt.token_ids] * copies)
            yield TextDecoder(self.network, make_prompt_cache(self.network), unread_BT, can_drop_rows=False)

    @cached_property
    def why_turns_run_alone(self) -> str | None:
        """None if the rows of a batch can be parked, and `resumed` together."""
        if not self.shares_prompts:
            return "it cannot share prompts."
        return self._try_resuming(one_copy=False)

    @cached_property
    def why_decoding_copies_prompts(self) -> str | None:
        """None if a decoding batch can keep one copy of each prompt."""
        return self._try_resuming(one_copy=True) if self.shares_prompts else "it cannot share prompts."

    @cached_property
    def why_passes_copy_prompts(self) -> str | None:
        is_tried = self.shares_prompts and isinstance(self._tried, Trial)
        return self._tried.why_passes_cannot_share(one_copy=True) if is_tried else "it reads its prompts one by one."

    @cached_property
    def why_prompts_are_read_whole(self) -> str | None:
        is_tried = self.shares_prompts and isinstance(self._tried, Trial)
        return self._tried.why_passes_cannot_share(stem_tokens=5) if is_tried else "it reads its prompts one by one."

    def stem_of(self, prompts: list[Prompt]) -> Stem | None:
        """Evaluated, under the weights that the network has now."""
        tokens = common_stem([prompt.token_ids for prompt in dict.fromkeys(prompts)])
        return self._stems.of(tokens, self.is_reference) if tokens and not self.why_prompts_are_read_whole else None

    def _try_resuming(self, one_copy: bool) -> str | None:
        tried = partial(self._tried.decoder, one_copy=one_copy)
        return why_turns_cannot_be_batched(self.network, self.sample_tokens, self._tried.decoder, tried, self.resumed)

    def _load_chat(self) -> Chat:
        return Chat(self.folder, self.config, self.settings)

    def _can_share_prompts(self, control: Control) -> bool:
        self._tried = trial = self._trial()
        if obstacle := trial.why_prompts_cannot_be_shared():
            trial.require_gradient()
            if self.trains and (fault := trial.why_plain_sampling_is_wrong()):
                control.emit(Notice(f"Do not trust this model's samples. Through its own cache, {fault}"))
            control.emit(Notice(f"This model takes the slower plain path, as it cannot share prompts: {obstacle}"))
        return obstacle is None

    def _can_pack_rows(self) -> bool:
        is_wanted = self.shares_prompts and self.prompts_per_pass != 1 and may_pack(self.settings)
        return is_wanted and why_rows_cannot_be_packed(self.network, self.sample_tokens) is None

    def _trial(self) -> Any:
        return Trial(self.network, self.sample_tokens)
