"""The model being trained: its weights, its scalar head, and its starting self as the reference.

Axis letters: B sequences, T tokens, N tokens without padding, D hidden size, V vocabulary.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, compress, count
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten, tree_unflatten

from engine.core.control import Control
from engine.methods.ppo import VALUE_HEAD
from engine.methods.reward import SCORE_HEAD
from engine.models.backend import MODEL_ERRORS, Backend, FastPaths
from engine.models.memory.budget import Budget
from engine.models.memory.costs import Costs, TowerSize, measured_costs
from engine.models.passes.array_trees import floats_in, same_shapes
from engine.models.passes.cpu_decoding import CpuDecoding
from engine.models.passes.cpu_math import cpu_math
from engine.models.passes.decoding import Decoder, RowCache
from engine.models.passes.logprobs import PerToken, in_chunks, repadded, token_logprobs, unpadded
from engine.models.passes.output_head import hidden_states
from engine.models.passes.packing import of_targets
from engine.models.passes.projections import FusedProjections, without_adapters
from engine.models.passes.shared_prompt import CommonPrefix, KeptPrefixes, common_tokens
from engine.models.passes.training_mode import stopping_before, training_mode
from engine.models.paths import PathChoice
from engine.models.probe import Probe, find_output_head, wanted_paths
from engine.models.weights.adapters import AdapterDropout
from engine.models.weights.names import Config, language_side
from engine.models.weights.precision import FLOAT_TYPES, float_type
from engine.models.weights.stacks import stack_projections
from engine.settings import Settings
from engine.tokens.micro_batch import LEAST_WIDTH, MicroBatch
from engine.tokens.prompt import Prompt

Weights = dict[str, mx.array]
# From some of a step's prompts, how many rows of each, and what to call between prompts.
Decoders = Callable[[list[Prompt], int, Callable[[], None]], Iterator[Decoder]]
# A shorter prompt is not worth a cache of its own.
_LEAST_SHARED_TOKENS = 16
# A decoding batch's cache grows by at most this many tokens at a time.
_RESERVED_TOKENS = 256


def is_head(weight_name: str) -> bool:
    return weight_name.partition(".")[0] in (VALUE_HEAD, SCORE_HEAD)


class Policy:
    """One that does not train is a reference or a teacher. It alone tells its backend which fast paths to take."""

    def __init__(
        self, library: type[Backend], folder: Path, settings: Settings, control: Control, trains: bool
    ) -> None:
        self.folder, self.settings, self._trains = folder, settings, trains
        self.network, self.config, self.adapter_config = self._load(library)
        self.chat = library.load_chat(folder, self.network, self.config, settings)
        control.poll()
        self.backend = library(self.network, self.chat, settings, trains)
        if trains:
            with suppress(*MODEL_ERRORS):  # The probe says why a model does not run.
                stack_projections(
                    self.network, partial(library.logits, self.network, Prompt(self.backend.sample_tokens))
                )
        self.probe, self._prefixes = Probe(self.backend, trains), KeptPrefixes(self.network)
        self.path_choice = PathChoice.of({})
        self.fast_paths = paths = self._fast_paths_under(settings)
        self.probe.report(settings, control)
        self.backend.output_head = find_output_head(self.backend)
        # Beyond it, logits belong to padding that another model does not have.
        self.vocabulary_limit: int | None = None
        self.budget = Budget(
            self._costs(), settings, library.prompts_per_pass, self._tower_size, paths.prompt_sharing, paths.packing
        )
        self._take_paths()
        self.head_name = settings.method.needs.head if trains else None
        if self.head_name:
            self._add_head(self.head_name)
        self.dropout = AdapterDropout(self.network, settings.lora.dropout)
        # An adapter is small enough to keep. Full weights are read again only if a reference is wanted.
        self._starting_weights = self._adapter_as_it_starts() if settings.lora.rank else None

    def configure(self, settings: Settings) -> None:
        """Take up changed live settings."""
        self.settings, self.budget = settings, replace(self.budget, settings=settings)
        self._take_paths()
        self.backend.configure(settings)

    def choose(self, choice: PathChoice) -> None:
        if choice != self.path_choice:
            self.path_choice = choice
            self._take_paths()

    def forget_readings(self) -> None:
        """Of common prefixes and of images, which are otherwise kept for later steps."""
        self._prefixes = KeptPrefixes(self.network)
        self.backend.forget_images()

    @contextmanager
    def arithmetic(self) -> Iterator[None]:
        """For a step or an evaluation to run in."""
        paths = self.fast_paths
        with (
            cpu_math() if paths.cpu_math else nullcontext(),
            FusedProjections(self.network).applied() if paths.fused_projections else nullcontext(),
        ):
            yield

    @contextmanager
    def differentiating(self, with_checkpoints: bool) -> Iterator[None]:
        """For a backward pass to be built in."""
        block = self._first_trained_block
        with (
            training_mode(self.network, with_checkpoints, self.fast_paths.lean_gradients),
            nullcontext() if block is None else stopping_before(block),
        ):
            yield

    def reader(self, decoder: Decoder) -> Callable[[mx.array], mx.array]:
        """`decoder.read`, in the arithmetic for a token at a time. It serves while the weights stay as they are."""
        read = decoder.read
        if self.fast_paths.fused_projections:
            read = FusedProjections(self.network, is_decoding=True).applied()(read)
        return CpuDecoding().applied()(read) if self.fast_paths.cpu_math else read

    @property
    def refills(self) -> bool:
        return self.fast_paths.refilling

    def weights(self) -> Weights:
        """The trainable ones."""
        return dict(tree_flatten(self.network.trainable_parameters()))

    def set_weights(self, weights: Weights) -> None:
        self.network.update(tree_unflatten(list(weights.items())))

    def hidden(self, batch: MicroBatch) -> mx.array:
        """(N, D): what the logits of the targets are made from."""
        saved = len(batch.sequences) - len(batch.groups) if self.settings.method.scores_samples else 0
        paths = self._paths(self.budget.is_worth_shared_cache(saved, batch.shared_length, batch.width))
        with self.backend.output_head.bypassed():
            return unpadded(self.backend.outputs(batch, paths), batch.targets)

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
        if batch.is_packed and self.fast_paths.packing:
            hidden_BTD = of_targets(states[-1], batch.packing)
        else:
            of_rows = states[-1:] if self.fast_paths.prompt_sharing else states
            hidden_BTD = mx.concatenate([each[:, -logprobs_BT.shape[1] :] for each in of_rows])
        return logprobs_BT, self.network[self.head_name](hidden_BTD.astype(mx.float32))[..., 0]

    def plan_decoding(self, prompts: list[Prompt], copies: int, limit: int) -> tuple[Decoders, int]:
        """How to begin decoding some of these prompts, and the most rows that fit in a batch."""
        budget, shortest, longest = self.budget, min(map(len, prompts)), max(map(len, prompts))
        saved = len(prompts) * (copies - 1)
        paths = self._paths(shortest >= _LEAST_SHARED_TOKENS and budget.is_worth_shared_cache(saved, shortest, limit))
        length: float = longest + limit
        if paths.shared_cache:
            # Its keys are float32, and the sampler's reading of a prompt is kept for the gradient.
            widened = (1 + 4 / budget.costs.number) / 2
            length = min(length, widened * (limit + 2 * longest / min(copies, budget.decoding_rows(length))))
        room, common = min(limit, _RESERVED_TOKENS), self._common_prefix(prompts)
        return partial(self.backend.decoders, room=room, paths=paths, common=common), budget.decoding_rows(length)

    def resumed(self, rows: list[RowCache], unread: list[list[int]], limit: int) -> Decoder:
        return self.backend.resumed(rows, unread, min(limit, _RESERVED_TOKENS))

    def cached_prefill(
        self, prompt: Prompt, common: CommonPrefix | None, from_sampling: Callable[[], Any] | None = None
    ) -> Any:
        """The prompt's prefix, evaluated. The sampler's is used again, unless padding has left it in another shape."""
        if not self.fast_paths.prompt_sharing:
            return None
        prefix = from_sampling() if from_sampling else None
        if prefix is None or (
            self.backend.prompts_per_pass != 1 and not same_shapes(prefix, self.backend.prefill(prompt, common))
        ):
            prefix = self.backend.prefill(prompt, common)
        mx.eval(floats_in(prefix))
        return prefix

    def common_prefix_of(self, parts: list[MicroBatch]) -> CommonPrefix | None:
        """Only where samples are scored: given responses may train on their prompts, and a teacher needs its own.

        With dropout, each group draws its own masks for all of its prompt.
        """
        if not self.settings.method.scores_samples or self.settings.lora.dropout:
            return None
        return self._common_prefix([group[0].prompt for part in parts for group in part.groups])

    @contextmanager
    def as_reference(self) -> Iterator["Policy"]:
        """The same network with the weights the run started from."""
        if self._starting_weights is None:
            self._starting_weights = dict(tree_flatten(self._load(type(self.backend))[0].trainable_parameters()))
        current, self.backend.is_reference = self.weights(), True
        self.set_weights(self._starting_weights)
        try:
            with nullcontext() if self.settings.model.adapter else without_adapters(self.network):
                yield self
        finally:
            self.set_weights(current)
            self.backend.is_reference = False

    def _load(self, library: type[Backend]) -> tuple[nn.Module, Config, Config]:
        """The network as the run begins with it, its config, and the config of its adapter."""
        network, config = library.load_network(self.folder, self.settings.model)
        if self._trains:
            adapter_config = library.make_trainable(network, self.settings)
        else:
            adapter_config = library.start_from_adapter(network, self.settings)
            network.freeze()
        for module in network.modules():  # Training must score the very policy that sampled.
            for name in [name for name, child in module.items() if isinstance(child, nn.Dropout)]:
                module[name] = nn.Identity()
        mx.eval(network.eval().parameters())
        return network, config, adapter_config

    @cached_property
    def _first_trained_block(self) -> nn.Module | None:
        """None unless there are blocks beneath it, and nothing trains but blocks and a head."""
        blocks = language_side(self.network).layers
        counts = [len(tree_flatten(block.trainable_parameters())) for block in blocks]
        if counts[0] or sum(counts) < sum(not is_head(name) for name in self.weights()):
            return None
        return next(compress(blocks, counts), None)

    def _take_paths(self) -> None:
        if (paths := self._fast_paths_under(self.settings)) != self.fast_paths:
            self.forget_readings()  # They hold the rounding of the old paths, which a resumed run would not have.
        self.fast_paths, least = paths, self.path_choice.sharing_threshold(self.settings)
        self.budget = replace(
            self.budget,
            shares_prompts=paths.prompt_sharing,
            packs_rows=paths.packing,
            is_lean=paths.is_lean,
            has_cpu_math=paths.cpu_math,
            least_shared_bytes=least,
        )

    def _fast_paths_under(self, settings: Settings) -> FastPaths:
        barred = self.backend.lacking_paths(self.network) | self.path_choice.barred(settings)
        return self.probe.passing(wanted_paths(settings, barred, self._trains))

    def _paths(self, is_worth_shared_cache: bool) -> FastPaths:
        return self.fast_paths if is_worth_shared_cache else replace(self.fast_paths, shared_cache=False)

    def _common_prefix(self, prompts: list[Prompt]) -> CommonPrefix | None:
        """Evaluated, under the weights that the network has now."""
        tokens = common_tokens([prompt.token_ids for prompt in dict.fromkeys(prompts)])
        return (
            self._prefixes.of(tokens, self.backend.is_reference) if tokens and self.fast_paths.common_prefix else None
        )

    def _tower_size(self, prompt: Prompt) -> TowerSize:
        """Of the tower's part in the prompt's backward pass."""
        return self.backend.tower_size(self.network, prompt) if self.settings.lora.vision else TowerSize()

    def _costs(self) -> Costs:
        backend, network = self.backend, self.network
        weight_bytes = sum(weight.nbytes for weight in dict(tree_flatten(network.parameters())).values())
        vocabulary = backend.logits(network, Prompt(backend.sample_tokens[:LEAST_WIDTH])).shape[-1]
        dtype, is_lora = FLOAT_TYPES[float_type(network)], bool(self.settings.lora.rank)
        costs = Costs.of(network, self.config, weight_bytes, dtype, vocabulary, is_lora)
        if costs.is_known or not self._trains:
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
            self.backend.logits(self.network, self.backend.sample_prompt)
        head = nn.Linear(states[-1].shape[-1], 1, bias=name == VALUE_HEAD)
        head.apply(mx.zeros_like)
        if (stored := Path(self.settings.model.adapter or self.folder) / f"{name}.safetensors").is_file():
            head.load_weights(str(stored))
        self.network[name] = head
        mx.eval(head.parameters())
