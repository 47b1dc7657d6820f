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
from engine.models.bodies import hidden_states
from engine.models.chat import Chat
from engine.models.decoders import Decoder, TextDecoder
from engine.models.loading import LoadedModel, load_network, load_trainable, load_untrained, model_folder
from engine.models.logprobs import LEAST_WIDTH, plain_logits, shared_prompt_logits, token_logprobs
from engine.models.shared_prompt import padded, shared_prompt_cache
from engine.models.sharing_check import why_prompts_cannot_be_shared
from engine.settings import Settings
from engine.settings.alignment_methods import Ppo, Reward
from engine.trainer import Control

Weights = dict[str, mx.array]


def is_head(weight_name: str) -> bool:
    return weight_name.partition(".")[0] in (Ppo.head, Reward.head)


class Policy:
    """A text model. `engine.vision.policy` has the one that sees images."""

    library = "mlx-lm"
    prompts_per_pass: int | None = None

    def __init__(self, settings: Settings, control: Control, folder: Path | None = None, trains: bool = True) -> None:
        """One that does not train is a reference or a teacher."""
        self.settings, self.trains = settings, trains
        # Beyond it, logits belong to padding that another model does not have.
        self.vocabulary_limit: int | None = None
        prepare_device()
        if trains and lacks_fast_blas():
            control.emit(Notice(f"Matrix products on this CPU are many times slower than need be. {INSTALL_HINT}"))
        self.folder = folder or model_folder(settings.model.name, control)
        control.emit(Progress("loading the model" if trains else f"loading {Path(settings.model.name).name}"))
        loaded = self._load_trainable()
        self.network, self.config, self.adapter_config = loaded.network, loaded.config, loaded.adapter_config
        self.chat = self._load_chat()
        control.poll()
        self.sample_tokens = self.chat.encode("12+34= One, two, three, four, five, six, seven.").token_ids[-16:]
        obstacle = self._try_out()
        self.shares_prompts = obstacle is None
        if obstacle:
            control.emit(Notice(f"This model takes the slower plain path, as it cannot share prompts: {obstacle}"))
        self.head_name = settings.method.head if trains else None
        if self.head_name:
            self._add_head(self.head_name)
        # An adapter is small enough to keep. Full weights are read again only if a reference is wanted.
        self._starting_weights = self.weights() if settings.lora.rank else None

    def configure(self, settings: Settings) -> None:
        """Take up changed live settings. A text model has none."""

    def weights(self) -> Weights:
        """The trainable ones."""
        return dict(tree_flatten(self.network.trainable_parameters()))

    def set_weights(self, weights: Weights) -> None:
        self.network.update(tree_unflatten(list(weights.items())))

    def logits(self, prompts: list[list[int]], completions: list[list[int]]) -> mx.array:
        """(B, T, V), for an equal number of consecutive completions per prompt."""
        compute = shared_prompt_logits if self.shares_prompts else plain_logits
        return self.allowed(compute(self.network, prompts, padded(completions, LEAST_WIDTH)))

    def logprobs(self, prompts: list[list[int]], completions: list[list[int]], temperature: float) -> mx.array:
        return token_logprobs(self.logits(prompts, completions), padded(completions, LEAST_WIDTH), temperature)

    def logprobs_and_head(
        self, prompts: list[list[int]], completions: list[list[int]], temperature: float
    ) -> tuple[mx.array, mx.array]:
        """Both (B, T), from one pass. The head's output at a token is of all that comes before it."""
        with hidden_states(self.network) as states:
            logprobs_BT = self.logprobs(prompts, completions, temperature)
        of_completions = states[-1:] if self.shares_prompts else states
        hidden_BTD = mx.concatenate([each[:, -logprobs_BT.shape[1] :] for each in of_completions])
        return logprobs_BT, self.network[self.head_name](hidden_BTD.astype(mx.float32))[..., 0]

    def beginning(self, prompt: list[int], length: int) -> list[int]:
        """The prompt's first tokens, as the prompt of completions that begin with its others."""
        return prompt[:length]

    def allowed(self, logits: mx.array) -> mx.array:
        """With the tokens that a completion may not hold made impossible."""
        return logits if self.vocabulary_limit is None else logits[..., : self.vocabulary_limit]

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
        return {name: weight for name, weight in self.weights().items() if not is_head(name)}

    def load_plainly(self, folder: Path, adapter: Path | None = None) -> nn.Module:
        """A model as its own library loads it, to check an export against."""
        network = load_network(folder, self.settings.model)[0]
        return load_adapters(network, str(adapter)) if adapter else network

    def probe_logits(self, network: nn.Module) -> mx.array:
        """Of a fixed input, from this policy's network or one like it."""
        logits_1TV: mx.array = network(mx.array([self.sample_tokens]))
        return logits_1TV

    def _load_trainable(self) -> LoadedModel:
        return (load_trainable if self.trains else load_untrained)(self.folder, self.settings)

    def _add_head(self, name: str) -> None:
        """It starts at zero, unless the starting adapter or model brings its own."""
        with hidden_states(self.network) as states:
            self.network(mx.array([self.sample_tokens]))
        head = nn.Linear(states[-1].shape[-1], 1, bias=name == Ppo.head)
        head.apply(mx.zeros_like)
        if (stored := Path(self.settings.model.adapter or self.folder) / f"{name}.safetensors").is_file():
            head.load_weights(str(stored))
        self.network[name] = head
        mx.eval(head.parameters())

    def _load_chat(self) -> Chat:
        return Chat(self.folder, self.config, self.settings)

    def _try_out(self) -> str | None:
        """Why prompts cannot be shared, if they cannot."""
        return why_prompts_cannot_be_shared(self.network, self.sample_tokens)
