"""The model being trained, and its starting self as the reference."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import load_adapters

from engine.blas import INSTALL_HINT
from engine.device import lacks_fast_blas, prepare_device
from engine.events import Notice, Progress
from engine.models.array_trees import floats_in, same_shapes
from engine.models.bodies import hidden_states
from engine.models.budget import Budget, Costs
from engine.models.chat import Chat
from engine.models.checkpointing import checkpointed
from engine.models.chunks import Measure, in_chunks
from engine.models.decoders import Decoder, TextDecoder
from engine.models.loading import LoadedModel, load_network, load_trainable, load_untrained, model_folder
from engine.models.logprobs import LEAST_WIDTH, plain_logits, shared_prompt_logits, token_logprobs
from engine.models.output_head import find_output_head
from engine.models.shared_prompt import one_row, padded, read_prompts, repadded, spread, unpadded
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
        self.output_head = find_output_head(self.network, self._sample_logits)
        self.budget = Budget(self._costs(), settings)
        self._given: Any = None
        # What sampling made of its prompts, by their identity, for as long as the weights stay as they are.
        self._sampled: dict[int, tuple[list[int], Callable[[], Any]]] = {}
        self.head_name = settings.method.head if trains else None
        if self.head_name:
            self._add_head(self.head_name)
        # An adapter is small enough to keep. Full weights are read again only if a reference is wanted.
        self._starting_weights = self._adapter_as_it_starts() if settings.lora.rank else None

    def configure(self, settings: Settings) -> None:
        """Take up changed live settings."""
        self.budget = replace(self.budget, settings=settings)

    def weights(self) -> Weights:
        """The trainable ones."""
        return dict(tree_flatten(self.network.trainable_parameters()))

    def set_weights(self, weights: Weights) -> None:
        self._sampled = {}
        self.network.update(tree_unflatten(list(weights.items())))

    def logits(self, prompts: list[list[int]], completions: list[list[int]]) -> mx.array:
        """(B, T, V), for an equal number of consecutive completions per prompt."""
        with self.output_head.bypassed():
            hidden_BTD = self._outputs(prompts, completions)
        return self.logits_of(hidden_BTD)

    def hidden(self, prompts: list[list[int]], completions: list[list[int]]) -> mx.array:
        """(N, D): what the logits of each completion's tokens are made from, with no padding between them."""
        with self.output_head.bypassed():
            return unpadded(self._outputs(prompts, completions), completions)

    def logits_of(self, hidden: mx.array) -> mx.array:
        return self.allowed(self.output_head(hidden))

    def per_token(self, prompts: list[list[int]], completions: list[list[int]], measure: Measure) -> list[mx.array]:
        """Each (B, T), and 0 at padding. `measure` is given the logits of some of the N tokens."""
        found = in_chunks(
            lambda hidden, rows: measure(self.logits_of(hidden), rows),
            self.hidden(prompts, completions),
            self.budget.chunk_tokens,
            self.output_head.layer,
            with_gradient=self.network.training,
        )
        return [repadded(each_N, completions, LEAST_WIDTH) for each_N in found]

    def logprobs(self, prompts: list[list[int]], completions: list[list[int]], temperature: float) -> mx.array:
        targets_N = mx.array([token for completion in completions for token in completion])
        return self.per_token(
            prompts, completions, lambda logits, rows: [token_logprobs(logits, targets_N[rows], temperature)]
        )[0]

    def read_prompt(self, prompt: list[int]) -> Any:
        """All that its completions need of it, not yet evaluated. Only where prompts are shared."""
        return read_prompts(self.network, [prompt])

    def prompt_as_read(self, prompt: list[int]) -> Any:
        """The same, evaluated. Sampling's pass is used again, unless padding has left it in another shape."""
        sampled = self._sampled[id(prompt)][1]() if id(prompt) in self._sampled else None
        if sampled is None or (self.prompts_per_pass != 1 and not same_shapes(sampled, self.read_prompt(prompt))):
            sampled = self.read_prompt(prompt)
        mx.eval(floats_in(sampled))
        return sampled

    @contextmanager
    def given(self, read: Any) -> Iterator[None]:
        """Passes over completions of one prompt start from this reading of it, unless that is None."""
        self._given = read
        try:
            yield
        finally:
            self._given = None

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
            read = read_prompts(self.network, prompts)
            mx.eval([layer.state for layer in read])
            self._sampled = {id(each): (each, partial(one_row, read, row)) for row, each in enumerate(prompts)}
            cache = spread(read, copies, room)
            last_B1 = mx.repeat(mx.array([prompt[-1:] for prompt in prompts]), copies, axis=0)
            yield TextDecoder(self.network, cache, last_B1, can_drop_rows=True)
            return
        for prompt in prompts:
            between_prompts()
            cache = make_prompt_cache(self.network)
            yield TextDecoder(self.network, cache, mx.array([prompt] * copies), can_drop_rows=False)

    @contextmanager
    def differentiable(self, with_checkpoints: bool = False) -> Iterator[None]:
        """Outside training mode, recurrent layers use Metal kernels that have no gradient."""
        self.network.train()
        try:
            with checkpointed(self.network) if with_checkpoints else nullcontext():
                yield
        finally:
            self.network.eval()

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """The same network with the weights the run started from."""
        if self._starting_weights is None:
            network = self._load_trainable().network
            self._starting_weights = dict(tree_flatten(network.trainable_parameters()))
        current, sampled = self.weights(), self._sampled
        self.set_weights(self._starting_weights)
        try:
            yield
        finally:
            self.set_weights(current)
            self._sampled = sampled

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

    def _outputs(self, prompts: list[list[int]], completions: list[list[int]]) -> mx.array:
        targets_BT = padded(completions, LEAST_WIDTH)
        if self.shares_prompts:
            return shared_prompt_logits(self.network, prompts, targets_BT, self._given)
        return plain_logits(self.network, prompts, targets_BT)

    def _sample_logits(self) -> mx.array:
        logits_1TV: mx.array = self.network(mx.array([self.sample_tokens[:LEAST_WIDTH]]))
        return logits_1TV

    def _costs(self) -> Costs:
        logits, weights = self._sample_logits(), dict(tree_flatten(self.network.parameters()))
        weight_bytes = sum(weight.nbytes for weight in weights.values())
        return Costs.of(self.network, self.config, weight_bytes, logits.dtype.size, logits.shape[-1])

    def _adapter_as_it_starts(self) -> Weights:
        """A new adapter adds nothing, which needs no copy to say."""
        weights = self.weights()
        if self.settings.model.adapter:
            return weights
        heads = {name: weight for name, weight in weights.items() if is_head(name)}
        halves = {name: weight for name, weight in weights.items() if name.endswith(".lora_b")}
        return heads | {name: mx.broadcast_to(mx.array(0, each.dtype), each.shape) for name, each in halves.items()}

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
