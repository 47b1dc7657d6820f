"""The model being trained, and its starting self as the reference."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import load_adapters

from engine.blas import INSTALL_HINT
from engine.device import lacks_fast_blas, prepare_device
from engine.events import Notice, Progress
from engine.models.chat import Chat
from engine.models.decoders import Decoder, TextDecoder
from engine.models.loading import LoadedModel, load_network, load_trainable, model_folder
from engine.models.logprobs import plain_logprobs, shared_prompt_logprobs
from engine.models.shared_prompt import shared_prompt_cache
from engine.models.sharing_check import why_prompts_cannot_be_shared
from engine.settings import Settings
from engine.trainer import Control

Weights = dict[str, mx.array]


class Policy:
    """A text model. `engine.vision.policy` has the one that sees images."""

    library = "mlx-lm"
    prompts_per_pass: int | None = None

    def __init__(self, settings: Settings, control: Control, folder: Path | None = None) -> None:
        self.settings = settings
        prepare_device()
        if lacks_fast_blas():
            control.emit(Notice(f"Matrix products on this CPU are many times slower than need be. {INSTALL_HINT}"))
        self.folder = folder or model_folder(settings.model.name, control)
        control.emit(Progress("loading the model"))
        loaded = self._load_trainable()
        self.network, self.config, self.adapter_config = loaded.network, loaded.config, loaded.adapter_config
        self.chat = self._load_chat()
        # An adapter is small enough to keep. Full weights are read again only if a reference is wanted.
        self._starting_weights = self.weights() if settings.lora.rank else None
        control.poll()
        self.sample_tokens = self.chat.encode("12+34= One, two, three, four, five, six, seven.").token_ids[-16:]
        obstacle = self._try_out()
        self.shares_prompts = obstacle is None
        if obstacle:
            control.emit(Notice(f"This model takes the slower plain path, as it cannot share prompts: {obstacle}"))

    def configure(self, settings: Settings) -> None:
        """Take up changed live settings. A text model has none."""

    def weights(self) -> Weights:
        """The trainable ones."""
        return dict(tree_flatten(self.network.trainable_parameters()))

    def set_weights(self, weights: Weights) -> None:
        self.network.update(tree_unflatten(list(weights.items())))

    def logprobs(self, prompts: list[list[int]], completions: list[list[int]], temperature: float) -> mx.array:
        compute = shared_prompt_logprobs if self.shares_prompts else plain_logprobs
        return compute(self.network, prompts, completions, temperature)

    def allowed(self, logits: mx.array) -> mx.array:
        """With the tokens that a completion may not hold made impossible."""
        return logits

    def decoders(
        self, prompts: list[list[int]], copies: int, room: int, between_prompts: Callable[[], None]
    ) -> Iterator[Decoder]:
        """Batches that hold `copies` rows of each prompt, in order. Finish one before taking the next."""
        if self.shares_prompts:
            cache = shared_prompt_cache(self.network, prompts, copies, room)
            last_B1 = mx.repeat(mx.array([prompt[-1:] for prompt in prompts]), copies, axis=0)
            yield TextDecoder(self.network, cache, last_B1, can_drop_rows=True)
            return
        for prompt in prompts:
            between_prompts()
            cache = make_prompt_cache(self.network)
            yield TextDecoder(self.network, cache, mx.array([prompt] * copies), can_drop_rows=False)

    @contextmanager
    def differentiable(self) -> Iterator[None]:
        """Outside training mode, recurrent layers use Metal kernels that have no gradient."""
        self.network.train()
        try:
            yield
        finally:
            self.network.eval()

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """The same network with the weights the run started from."""
        if self._starting_weights is None:
            network = self._load_trainable().network
            self._starting_weights = dict(tree_flatten(network.trainable_parameters()))
        current = self.weights()
        self.set_weights(self._starting_weights)
        try:
            yield
        finally:
            self.set_weights(current)

    def adapter_weights(self) -> Weights:
        return self.weights()

    def load_plainly(self, folder: Path, adapter: Path | None = None) -> nn.Module:
        """A model as its own library loads it, to check an export against."""
        network = load_network(folder, self.settings.model)[0]
        return load_adapters(network, str(adapter)) if adapter else network

    def probe_logits(self, network: nn.Module) -> mx.array:
        """Of a fixed input, from this policy's network or one like it."""
        logits_1TV: mx.array = network(mx.array([self.sample_tokens]))
        return logits_1TV

    def _load_trainable(self) -> LoadedModel:
        return load_trainable(self.folder, self.settings)

    def _load_chat(self) -> Chat:
        return Chat(self.folder, self.config, self.settings)

    def _try_out(self) -> str | None:
        """Why prompts cannot be shared, if they cannot."""
        return why_prompts_cannot_be_shared(self.network, self.sample_tokens)
