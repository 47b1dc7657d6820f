"""The model being trained: its weights, its scalar head, and its starting self as the reference.

Axis letters: B sequences, T tokens, N tokens without padding, D hidden size, V vocabulary.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, compress, count
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten, tree_unflatten

from engine.methods.ppo import VALUE_HEAD
from engine.methods.reward import SCORE_HEAD
from engine.models.memory.budget import Budget
from engine.models.memory.costs import Costs, TowerSize
from engine.models.memory.measuring import measured_costs
from engine.models.passes.array_trees import floats_in, same_shapes
from engine.models.passes.bodies import hidden_states
from engine.models.passes.chunks import PerToken, in_chunks
from engine.models.passes.logprobs import token_logprobs
from engine.models.passes.packing import of_targets
from engine.models.passes.shared_prompt import Stem, repadded, unpadded
from engine.models.text.backend import TextBackend
from engine.models.weights.adapters import AdapterDropout
from engine.models.weights.precision import FLOAT_TYPES, float_type
from engine.settings import Settings
from engine.tokens.micro_batch import LEAST_WIDTH, MicroBatch
from engine.tokens.prompt import Prompt

Weights = dict[str, mx.array]


def is_head(weight_name: str) -> bool:
    return weight_name.partition(".")[0] in (VALUE_HEAD, SCORE_HEAD)


class Policy:
    """One whose backend does not train is a reference or a teacher."""

    def __init__(self, backend: TextBackend) -> None:
        self.backend, self.settings, self.network, self.chat = backend, backend.settings, backend.network, backend.chat
        # Beyond it, logits belong to padding that another model does not have.
        self.vocabulary_limit: int | None = None
        self.budget = Budget(
            self._costs(),
            self.settings,
            backend.shares_prompts,
            backend.prompts_per_pass,
            self._tower_size,
            backend.packs_rows,
        )
        self.head_name = self.settings.method.needs.head if backend.trains else None
        if self.head_name:
            self._add_head(self.head_name)
        self.dropout = AdapterDropout(self.network, self.settings.lora.dropout)
        # An adapter is small enough to keep. Full weights are read again only if a reference is wanted.
        self._starting_weights = self._adapter_as_it_starts() if self.settings.lora.rank else None

    def configure(self, settings: Settings) -> None:
        """Take up changed live settings."""
        self.budget = replace(self.budget, settings=settings)
        self.backend.configure(settings)

    def weights(self) -> Weights:
        """The trainable ones."""
        return dict(tree_flatten(self.network.trainable_parameters()))

    def set_weights(self, weights: Weights) -> None:
        self.network.update(tree_unflatten(list(weights.items())))

    def hidden(self, batch: MicroBatch) -> mx.array:
        """(N, D): what the logits of the targets are made from."""
        with self.backend.output_head.bypassed():
            return unpadded(self.backend.outputs(batch), batch.targets)

    def logits_of(self, hidden: mx.array) -> mx.array:
        return self.allowed(self.backend.output_head(hidden))

    def allowed(self, logits: mx.array) -> mx.array:
        logits = self.backend.allowed(logits)
        return logits if self.vocabulary_limit is None else logits[..., : self.vocabulary_limit]

    def per_token(self, batch: MicroBatch, compute: PerToken, wanted_N: list[bool] | None = None) -> list[mx.array]:
        """Each (B, T), and 0 at padding. `compute` is given the logits of some of the N tokens, or of those wanted."""
        hidden_ND, places = self.hidden(batch), None
        if wanted_N and not all(wanted_N):
            hidden_ND = hidden_ND[mx.array(list(compress(count(), wanted_N)))]
            places = mx.cumsum(mx.array(wanted_N, mx.int32)) * mx.array(wanted_N)
        results = in_chunks(
            lambda hidden, rows: compute(self.logits_of(hidden), rows),
            hidden_ND,
            self.budget.chunk_tokens,
            self.backend.output_head.layer,
            with_gradient=self.network.training,
        )
        if places is not None:
            results = [mx.pad(each, (1, 0))[places] for each in results]
        return [repadded(each_N, batch.targets, LEAST_WIDTH) for each_N in results]

    def logprobs(self, batch: MicroBatch, temperature: float = 1.0) -> mx.array:
        """Between the replies of a conversation, a token that has no weight gets no logits, and 0."""
        wanted_N = batch.scored_targets
        targets_N = mx.array(list(compress(chain.from_iterable(batch.targets), wanted_N)))
        return self.per_token(
            batch, lambda logits, rows: [token_logprobs(logits, targets_N[rows], temperature)], wanted_N
        )[0]

    def logprobs_and_head(self, batch: MicroBatch, temperature: float = 1.0) -> tuple[mx.array, mx.array]:
        """Both (B, T), from one pass. The head's output at a token is of all that comes before it."""
        with hidden_states(self.network) as states:
            logprobs_BT = self.logprobs(batch, temperature)
        if batch.is_packed and self.backend.packs_rows:
            hidden_BTD = of_targets(states[-1], batch.packing)
        else:
            of_rows = states[-1:] if self.backend.shares_prompts else states
            hidden_BTD = mx.concatenate([each[:, -logprobs_BT.shape[1] :] for each in of_rows])
        return logprobs_BT, self.network[self.head_name](hidden_BTD.astype(mx.float32))[..., 0]

    def cached_prefill(
        self, prompt: Prompt, from_sampling: Callable[[], Any] | None = None, stem: Stem | None = None
    ) -> Any:
        """The prompt's prefix, evaluated. The sampler's is used again, unless padding has left it in another shape."""
        prefix = from_sampling() if from_sampling else None
        if prefix is None or (
            self.backend.prompts_per_pass != 1 and not same_shapes(prefix, self.backend.prefill(prompt, stem))
        ):
            prefix = self.backend.prefill(prompt, stem)
        mx.eval(floats_in(prefix))
        return prefix

    def stem_of(self, parts: list[MicroBatch]) -> Stem | None:
        """Only where samples are scored: given responses may train on their prompts, and a teacher needs its own.

        With dropout, each group draws its own masks for all of its prompt.
        """
        is_wanted = self.settings.method.scores_samples and not self.settings.lora.dropout
        return self.backend.stem_of([group[0].prompt for part in parts for group in part.groups]) if is_wanted else None

    def keeps_one_copy(self, part: MicroBatch) -> bool:
        copies = len(part.sequences) - len(part.groups)
        is_wanted = self.settings.method.scores_samples and self.budget.is_worth_one_copy(
            copies, part.shared_length, part.width
        )
        return is_wanted and not self.backend.why_passes_copy_prompts

    @contextmanager
    def as_reference(self) -> Iterator["Policy"]:
        """The same network with the weights the run started from."""
        if self._starting_weights is None:
            self._starting_weights = dict(tree_flatten(self.backend.load()[0].trainable_parameters()))
        current, self.backend.is_reference = self.weights(), True
        self.set_weights(self._starting_weights)
        try:
            yield self
        finally:
            self.set_weights(current)
            self.backend.is_reference = False

    def _tower_size(self, prompt: Prompt) -> TowerSize:
        """Of the tower's part in the prompt's backward pass."""
        return self.backend.tower_size(self.network, prompt) if self.settings.lora.vision else TowerSize()

    def _costs(self) -> Costs:
        backend, network = self.backend, self.network
        weight_bytes = sum(weight.nbytes for weight in dict(tree_flatten(network.parameters())).values())
        vocabulary = backend.logits(network, Prompt(backend.sample_tokens[:LEAST_WIDTH])).shape[-1]
        number, is_lora = FLOAT_TYPES[float_type(network)].size, bool(self.settings.lora.rank)
        costs = Costs.of(network, backend.config, weight_bytes, number, vocabulary, is_lora)
        if costs.is_known or not backend.trains:
            return costs
        return measured_costs(costs, backend.output_head, backend.logits, backend.sample_tokens[-1])

    def _adapter_as_it_starts(self) -> Weights:
        """A new adapter adds nothing, which needs no copy to say."""
        weights = self.weights()
        if self.settings.model.adapter:
            return weights
        heads = {name: weight for name, weight in weights.items() if is_head(name)}
        halves = {name: weight for name, weight in weights.items() if name.endswith(".lora_b")}
        return heads | {name: mx.broadcast_to(mx.array(0, each.dtype), each.shape) for name, each in halves.items()}

    def _add_head(self, name: str) -> None:
        """It starts at zero, unless the starting adapter or model brings its own."""
        with hidden_states(self.network) as states:
            self.backend.logits(self.network, self.backend.probe)
        head = nn.Linear(states[-1].shape[-1], 1, bias=name == VALUE_HEAD)
        head.apply(mx.zeros_like)
        if (stored := Path(self.settings.model.adapter or self.backend.folder) / f"{name}.safetensors").is_file():
            head.load_weights(str(stored))
        self.network[name] = head
        mx.eval(head.parameters())
