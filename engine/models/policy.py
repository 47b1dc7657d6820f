"""The model being trained, and its starting self as the reference."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import load_adapters

from engine.core.control import Control
from engine.core.events import Notice, Progress
from engine.host.blas import INSTALL_HINT
from engine.host.device import lacks_fast_blas, prepare_device
from engine.methods.alignment_methods import Ppo, Reward
from engine.models.array_trees import floats_in, same_shapes
from engine.models.bodies import hidden_states
from engine.models.budget import Budget
from engine.models.chunks import Measure, in_chunks
from engine.models.costs import Costs, TowerSize
from engine.models.decoders import Decoder, TextDecoder
from engine.models.loading import LoadedModel, load_network, load_trainable, load_untrained, model_folder
from engine.models.logprobs import LEAST_WIDTH, plain_logits, shared_prompt_logits, token_logprobs
from engine.models.loss_scaler import LossScaler
from engine.models.measuring import measured_costs
from engine.models.output_head import find_output_head
from engine.models.precision import FLOAT_TYPES, float_type
from engine.models.shared_prompt import one_row, padded, read_prompts, repadded, spread, unpadded
from engine.models.sharing_check import Trial
from engine.models.training_mode import training_mode
from engine.settings import Settings
from engine.tokens.chat import Chat

Weights = dict[str, mx.array]


def is_head(weight_name: str) -> bool:
    return weight_name.partition(".")[0] in (Ppo.head, Reward.head)


class Policy:
    """A text model. `engine.vision.backend` has the one that sees images."""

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
        self.folder = folder or model_folder(settings, control)
        # The hub's cache names a snapshot's folder by its commit.
        self.commit = None if Path(settings.model.name).is_absolute() else self.folder.name
        control.emit(Progress("loading the model" if trains else f"loading {Path(settings.model.name).name}"))
        loaded = self._load_trainable()
        self.network, self.config, self.adapter_config = loaded.network, loaded.config, loaded.adapter_config
        self.chat = self._load_chat()
        control.poll()
        self.sample_tokens = self.chat.encode("12+34= One, two, three, four, five, six, seven.").token_ids[-16:]
        self.shares_prompts = self._can_share_prompts(control)
        self.loss_scaler = LossScaler() if float_type(self.network) == "float16" else None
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

    def differentiable(self, with_checkpoints: bool = False) -> AbstractContextManager[None]:
        return training_mode(self.network, with_checkpoints)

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

    def load_base(self, adapter: Path | None = None) -> nn.Module:
        """The base model as its own library loads it, lazily, to check an export against."""
        network = load_network(self.folder, self.settings.model)[0]
        return load_adapters(network, str(adapter)) if adapter else network

    def load_plainly(self, folder: Path) -> nn.Module:
        """The same of a whole model, with nothing rounded."""
        return load_network(folder, self.settings.model.model_copy(update={"dtype": "float32"}))[0]

    def probe_logits(self, network: nn.Module) -> mx.array:
        """Of a fixed input, from this policy's network or one like it."""
        return self.text_logits(network, self.sample_tokens)

    @staticmethod
    def text_logits(network: nn.Module, tokens: list[int]) -> mx.array:
        logits_1TV: mx.array = network(mx.array([tokens]))
        return logits_1TV

    @staticmethod
    def size_of_tower(network: nn.Module, prompt: list[int]) -> TowerSize:
        return TowerSize()

    def tower_size(self, prompt: list[int]) -> TowerSize:
        """Of the tower's part in the prompt's backward pass."""
        return self.size_of_tower(self.network, prompt) if self.settings.lora.vision else TowerSize()

    def _outputs(self, prompts: list[list[int]], completions: list[list[int]]) -> mx.array:
        targets_BT = padded(completions, LEAST_WIDTH)
        if self.shares_prompts:
            return shared_prompt_logits(self.network, prompts, targets_BT, self._given)
        return plain_logits(self.network, prompts, targets_BT)

    def _sample_logits(self, network: nn.Module) -> mx.array:
        return self.text_logits(network, self.sample_tokens[:LEAST_WIDTH])

    def _costs(self) -> Costs:
        network, logits = self.network, self._sample_logits(self.network)
        weight_bytes = sum(weight.nbytes for weight in dict(tree_flatten(network.parameters())).values())
        number, is_lora = FLOAT_TYPES[float_type(network)].size, bool(self.settings.lora.rank)
        costs = Costs.of(network, self.config, weight_bytes, number, logits.shape[-1], is_lora)
        if costs.is_known or not self.trains:
            return costs
        return measured_costs(costs, self.output_head, self.text_logits, self.sample_tokens[-1])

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

    def _can_share_prompts(self, control: Control) -> bool:
        trial = self._trial()
        if obstacle := trial.why_prompts_cannot_be_shared():
            trial.require_gradient()
            if self.trains and (fault := trial.why_plain_sampling_is_wrong()):
                control.emit(Notice(f"Do not trust this model's samples. Through its own cache, {fault}"))
            control.emit(Notice(f"This model takes the slower plain path, as it cannot share prompts: {obstacle}"))
        return obstacle is None

    def _trial(self) -> Any:
        return Trial(self.network, self.sample_tokens)
