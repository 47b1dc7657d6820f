"""Estimates a step's memory from the shapes of a network and the lengths of the rows."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from engine.checking.rows import MeasuredRow
from engine.checking.stored_precision import expected_float_type, stored_files
from engine.core.control import Control
from engine.core.records import Rollout
from engine.learners.planning import pass_sizes, plan_passes
from engine.methods.base import Sampling
from engine.models.backend import Backend, FastPaths, unloadable
from engine.models.load import choose_backend, read_config
from engine.models.memory.budget import CHUNK_COPIES, Budget
from engine.models.memory.costs import Costs, PassSize, linear_shapes, measured_costs
from engine.models.paths import PathChoice
from engine.models.probe import Probe, find_output_head, wanted_paths
from engine.models.weights.adapters import chosen_layers
from engine.models.weights.names import language_config, language_side, vision_side
from engine.models.weights.precision import cloned
from engine.settings import Settings
from engine.tokens.chat import Chat
from engine.tokens.micro_batch import MicroBatch
from engine.tokens.prompt import Prompt
from engine.tokens.sequences import TokenSequence

# For each trained number, in float32: a master, two moments, a gradient and its sum; and with an update's new copies.
_BYTES_PER_TRAINED, _BYTES_PER_UPDATED = 20, 32
# More of either only makes more passes, and none of them larger.
_MOST_GROUPS, _MOST_ROWS, _LONGEST_ROW = 256, 256, 1 << 20
# MLX allocates for the next chunks of logits while the one before is still being computed.
_CHUNKS_ALIVE = 2.5


@dataclass(frozen=True)
class Outline:
    """A model without its weights: its chat template, and a network whose arrays are never computed."""

    network: nn.Module
    config: dict[str, Any]
    chat: Chat
    folder: Path
    backend: type[Backend]
    float_type: mx.Dtype


def outline_of(settings: Settings, with_images: bool, control: Control, trains: bool = True) -> Outline:
    backend, folder = choose_backend(settings, control, with_images, trains, with_weights=False)
    config = read_config(folder, settings)
    try:
        network = backend.build_network(config, folder, settings.model.trust_remote_code)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ImportError) as error:
        raise unloadable(backend.library, settings.model, error) from error
    chat = backend.load_chat(folder, network, config, settings)
    return Outline(network, config, chat, folder, backend, expected_float_type(folder, config, settings.model))


def weight_bytes(outline: Outline, settings: Settings, trains: bool) -> float:
    packing = outline.config.get("quantization") or {"bits": settings.model.quantize}
    size = outline.float_type.size
    if not packing.get("bits") or (trains and not settings.lora.rank):
        return size * _count(outline.network)
    unpacked = 0 if _has_packed_tower(outline) else sum(map(_count, vision_side(outline.network)))
    packed_size = packing["bits"] / 8 + 2 * size / packing.get("group_size", 64)
    return float(size * unpacked + packed_size * (_count(outline.network) - unpacked))


def training_bytes(outline: Outline, settings: Settings, rows: list[MeasuredRow]) -> dict[str, float]:
    """Of the phase that needs most: the largest backward pass, decoding, or reading an image."""
    backend, sampling = outline.backend, settings.method.sampling
    costs, paths = _costs(outline, settings)
    tower_size = partial(backend.tower_size, outline.network)
    budget = Budget(
        costs,
        settings,
        backend.prompts_per_pass,
        tower_size,
        paths.prompt_sharing,
        paths.packing,
        is_lean=paths.is_lean,
        has_cpu_math=paths.cpu_math,
    )
    batches = longest_passes(budget, rows)
    phases = [_backward_bytes(budget, size) for batch in batches for size in pass_sizes(budget, batch)]
    prompt = batches[0].sequences[0].prompt
    phases.append((costs.frozen_tower_bytes(budget.tower_size(prompt)), 0))
    if sampling:
        length = len(prompt) + sampling.max_length
        decoded = min(settings.train.batch_size * sampling.copies, budget.decoding_rows(length))
        phases.append((decoded * budget.decoding_row_bytes(length), 0))
    activations, logits = max(phases, key=sum)
    trained = _trained_numbers(outline.network, settings)
    optimiser = max(_BYTES_PER_TRAINED * trained, _BYTES_PER_UPDATED * trained - activations - logits)
    if costs.number == 4 and not settings.lora.rank:  # Such weights are their own master.
        optimiser -= 4 * trained
    return {"weights": costs.weights, "optimiser": optimiser, "activations": activations, "logits": logits}


def longest_passes(budget: Budget, rows: list[MeasuredRow]) -> list[MicroBatch]:
    """One of each size, in a step whose rows are all the longest that fits and whose completions reach their limit."""
    data, method = budget.settings.data, budget.settings.method
    fitting = [row for row in rows if len(row.prompt) <= data.max_prompt_length] or rows[:1]
    longest = [
        row.responses
        for row in fitting
        if row.responses and all(len(each.weights) <= data.max_length for each in row.responses)
    ]
    if method.sampling or not longest:
        prompt, sampling = max((row.prompt for row in fitting), key=len), method.sampling or Sampling(1.0, 1)
        reply = prompt.token_ids[-1:] * min(sampling.max_length, _LONGEST_ROW)
        sequence = TokenSequence.replying(prompt, reply, [1.0] * len(reply), Rollout("", reply, [], "stop"))
        longest.append([sequence] * min(sampling.copies, _MOST_ROWS))
    group = max(longest, key=lambda group: MicroBatch([group]).tokens)
    numbers = range(min(budget.settings.train.batch_size, _MOST_GROUPS))
    groups = [_beginning_otherwise(group, number) if budget.packs_rows else group for number in numbers]
    batches = plan_passes(budget, groups, method.scores_samples)
    return list({(batch.is_piece, len(batch.groups), len(batch.sequences)): batch for batch in batches}.values())


def _beginning_otherwise(group: list[TokenSequence], number: int) -> list[TokenSequence]:
    """Packed, copies of one row would share their whole prompt, which a step's rows need not."""
    tokens = group[0].prompt.token_ids
    distinct = sorted(set(tokens))
    first = [distinct[place % len(distinct)] for place in (number, number // len(distinct))]
    prompt = Prompt([*first, *tokens[2:]][: len(tokens)])
    return [replace(sequence, prompt=prompt) for sequence in group]


def _backward_bytes(budget: Budget, size: PassSize) -> tuple[float, float]:
    tokens = min(_CHUNKS_ALIVE * budget.chunk_tokens, size.rows * size.row_length)
    logits = CHUNK_COPIES * 4 * budget.costs.vocabulary * tokens
    return budget.pass_bytes(size, budget.needs_checkpointing(size)), logits


def _costs(outline: Outline, settings: Settings) -> tuple[Costs, FastPaths]:
    """With the fast paths that shape a pass. An architecture that is not known is tried, on random weights."""
    network, dtype = outline.network, outline.float_type
    weights = weight_bytes(outline, settings, trains=True)
    vocabulary = int(language_config(outline.config).get("vocab_size") or len(outline.chat.vocabulary()))
    costs = Costs.of(network, outline.config, weights, dtype, vocabulary, bool(settings.lora.rank))
    wanted = wanted_paths(settings, outline.backend.lacking_paths(network) | PathChoice.of({}).barred(settings))
    if costs.is_known:
        return costs, wanted
    backend = outline.backend(_hollow(network, dtype, settings), outline.chat, settings, True)
    paths = Probe(backend).passing(FastPaths(prompt_sharing=wanted.prompt_sharing, packing=wanted.packing))
    return measured_costs(costs, find_output_head(backend), backend.logits, backend.sample_tokens[-1]), paths


def _hollow(network: nn.Module, dtype: mx.Dtype, settings: Settings) -> nn.Module:
    """It runs as the real one does, but its matrices of one shape are all one array."""
    network, matrices = cloned(network), dict[tuple[int, ...], mx.array]()
    network.set_dtype(dtype)
    network.apply(lambda each: matrices.setdefault(each.shape, each) if each.ndim > 1 else each)
    if rank := settings.lora.rank:
        language = language_side(network.freeze())
        linear_to_lora_layers(language, len(language.layers), {"rank": rank, "scale": 1.0, "dropout": 0.0})
    mx.eval(language_side(network).parameters())
    return network


def _trained_numbers(network: nn.Module, settings: Settings) -> int:
    lora = settings.lora
    if not lora.rank:
        of_language = _count(language_side(network)) if lora.language else 0
        return of_language + (sum(map(_count, vision_side(network))) if lora.vision else 0)
    adapts_experts = not vision_side(network)  # mlx-lm does, and mlx-vlm does not.
    layers = chosen_layers(network, lora).values()
    return lora.rank * sum(map(sum, linear_shapes(*layers, experts_per_token=1 << 30 if adapts_experts else 1)))


def _has_packed_tower(outline: Outline) -> bool:
    """Most conversions leave it as it was."""
    names = stored_files(outline.folder)
    return any(name.endswith(".scales") and name.startswith(("vision", "visual")) for name in names)


def _count(module: nn.Module) -> int:
    return sum(array.size for array in dict(tree_flatten(module.parameters())).values())
