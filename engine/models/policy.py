"""The model being trained, and its starting self as the reference."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from engine.blas import INSTALL_HINT
from engine.device import lacks_fast_blas, prepare_device
from engine.events import Notice, Progress
from engine.models.chat import Chat
from engine.models.loading import load_trainable, model_folder
from engine.models.logprobs import plain_logprobs, shared_prompt_logprobs
from engine.models.sharing_check import why_prompts_cannot_be_shared
from engine.settings import Settings
from engine.trainer import Control

Weights = dict[str, mx.array]


class Policy:
    def __init__(self, settings: Settings, control: Control) -> None:
        self.settings = settings
        prepare_device()
        if lacks_fast_blas():
            control.emit(Notice(f"Matrix products on this CPU are many times slower than need be. {INSTALL_HINT}"))
        self.folder = model_folder(settings.model.name, control)
        control.emit(Progress("loading the model"))
        loaded = load_trainable(self.folder, settings)
        self.network, self.config, self.adapter_config = loaded.network, loaded.config, loaded.adapter_config
        self.chat = Chat(self.folder, self.config, settings)
        # An adapter is small enough to keep. Full weights are read again only if a reference is wanted.
        self._starting_weights = self.weights() if settings.lora.rank else None
        control.poll()
        self.sample_tokens = self.chat.encode("12+34= One, two, three, four, five, six, seven.").token_ids[-16:]
        obstacle = why_prompts_cannot_be_shared(self.network, self.sample_tokens)
        self.shares_prompts = obstacle is None
        if obstacle:
            control.emit(Notice(f"This model takes the slower plain path, as it cannot share prompts: {obstacle}"))

    def weights(self) -> Weights:
        """The trainable ones."""
        return dict(tree_flatten(self.network.trainable_parameters()))

    def set_weights(self, weights: Weights) -> None:
        self.network.update(tree_unflatten(list(weights.items())))

    def logprobs(self, prompts: list[list[int]], completions: list[list[int]], temperature: float) -> mx.array:
        compute = shared_prompt_logprobs if self.shares_prompts else plain_logprobs
        return compute(self.network, prompts, completions, temperature)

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
            network = load_trainable(self.folder, self.settings).network
            self._starting_weights = dict(tree_flatten(network.trainable_parameters()))
        current = self.weights()
        self.set_weights(self._starting_weights)
        try:
            yield
        finally:
            self.set_weights(current)
