"""Estimates a step's memory from the shapes of a network and the lengths of the rows."""

import json
from dataclasses import dataclass
from functools import cache

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from engine.checking.outline import Outline
from engine.checking.rows import Measured
from engine.core.records import Rollout
from engine.host.device import compute_dtype
from engine.learners.micro_batches import MicroBatch, pass_sizes, plan_passes
from engine.methods.base import RewardedMethod
from engine.models.budget import CHUNK_COPIES, Budget
from engine.models.costs import LANGUAGE, Costs, PassSize, TowerSize, linear_shapes, vision_side
from engine.models.measuring import measured_costs
from engine.models.output_head import find_output_head
from engine.models.policy import Policy
from engine.models.precision import FLOAT_TYPES, cloned
from engine.models.sharing_check import require_gradient
from engine.settings import Settings

# For each trained number, in float32: a master, two moments, a gradient and its sum; and with an update's new copies.
_BYTES_PER_TRAINED, _BYTES_PER_UPDATED = 20, 32
# More of either only makes more passes, and none of them larger.
_MOST_GROUPS, _MOST_ROWS, _LONGEST_ROW = 256, 256, 1 << 20


@dataclass(frozen=True)
class PlannedPolicy:
    """What the planner asks of a policy, answered from its outline."""

    outline: Outline
    budget: Budget
    shares_prompts: bool = True

    @property
    def prompts_per_pass(self) -> int | None:
        return self.outline.kind.prompts_per_pass

    def tower_size(self, prompt: list[int]) -> TowerSize:
        return self.outline.kind.size_of_tower(self.outline.network, prompt)


def weight_bytes(outline: Outline, settings: Settings, trains: bool) -> float:
    packing, size = outline.config.get("quantization") or {}, _float_type(outline, settings).size
    if not packing.get("bits") or (trains and not settings.lora.rank):
        return size * _count(outline.network)
    unpacked = 0 if _has_packed_tower(outline) else sum(map(_count, vision_side(outline.network)))
    packed_size = packing["bits"] / 8 + 2 * size / packing.get("group_size", 64)
    return float(size * unpacked + packed_size * (_count(outline.network) - unpacked))


def training_bytes(outline: Outline, settings: Settings, rows: list[Measured]) -> dict[str, float]:
    """Of the phase that needs most: the largest backward pass, decoding, or reading an image."""
    policy = PlannedPolicy(outline, Budget(_costs(outline, settings), settings))
    budget, costs, groups = policy.budget, policy.budget.costs, longest_groups(settings, rows)
    phases = [
        _backward_bytes(budget, size) for batch in longest_passes(policy, groups) for size in pass_sizes(policy, batch)
    ]
    prompt, rollouts = groups[0]
    phases.append((costs.frozen_tower_bytes(policy.tower_size(prompt)), 0))
    if hasattr(settings.method, "max_completion_length"):
        length = len(prompt) + len(rollouts[0].token_ids)
        decoded = min(settings.train.batch_size * _copies(settings), budget.decoding_rows(length))
        phases.append((decoded * budget.decoding_row_bytes(length), 0))
    activations, logits = max(phases, key=sum)
    trained = _trained_numbers(outline.network, settings)
    optimiser = max(_BYTES_PER_TRAINED * trained, _BYTES_PER_UPDATED * trained - activations - logits)
    return {"weights": costs.weights, "optimiser": optimiser, "activations": activations, "logits": logits}


def longest_groups(settings: Settings, rows: list[Measured]) -> list[tuple[list[int], list[Rollout]]]:
    """A step in which every row is the longest that fits, and every completion reaches its limit."""
    data = settings.data
    fitting = [row for row in rows if len(row.prompt) <= data.max_prompt_length] or rows[:1]
    prompt = max((row.prompt for row in fitting), key=len)
    given = [each for row in fitting for each in row.responses if len(each.weights) <= data.max_length]
    if given:  # Training may begin at an earlier reply.
        longest = max(given, key=lambda each: len(each.weights) - each.first_trained)
        prompt = (
            prompt[: longest.first_trained]
            if longest.first_trained < len(longest.context) and type(prompt) is list
            else prompt
        )
    lengths = [
        getattr(settings.method, "max_completion_length", 1),
        *(len(each.weights) - each.first_trained for each in given),
    ]
    rollout = Rollout("", prompt[-1:] * min(max(lengths), _LONGEST_ROW), [], "stop")
    count = min(_MOST_ROWS, max(_copies(settings), *(len(row.responses) for row in fitting)))
    return [(prompt, [rollout] * count)] * min(settings.train.batch_size, _MOST_GROUPS)


def longest_passes(
    policy: Policy | PlannedPolicy, groups: list[tuple[list[int], list[Rollout]]]
) -> list[MicroBatch[Rollout]]:
    """One of each size."""
    batches = plan_passes(policy, groups, divisible=isinstance(policy.budget.settings.method, RewardedMethod))
    return list({(batch.is_piece, len(batch.prompts), len(batch.rollouts)): batch for batch in batches}.values())


def _backward_bytes(budget: Budget, size: PassSize) -> tuple[float, float]:
    logits = CHUNK_COPIES * 4 * budget.costs.vocabulary * min(budget.chunk_tokens, size.rows * size.row_length)
    return budget.pass_bytes(size, budget.needs_checkpointing(size)), logits


def _costs(outline: Outline, settings: Settings) -> Costs:
    network, dtype, token = outline.network, _float_type(outline, settings), min(outline.chat.end_tokens, default=0)
    forward, weights = outline.kind.text_logits, weight_bytes(outline, settings, trains=True)
    costs = Costs.of(network, outline.config, weights, dtype.size, _vocabulary(outline), bool(settings.lora.rank))
    if costs.is_known:
        return costs
    network = _hollow(network, dtype, settings)
    require_gradient(network, lambda: forward(network, [token] * 2))
    return measured_costs(costs, find_output_head(network, lambda each: forward(each, [token] * 2)), forward, token)


def _hollow(network: nn.Module, dtype: mx.Dtype, settings: Settings) -> nn.Module:
    """It runs as the real one does, but all of its weights of one shape are the same zeros."""
    zeros, network = cache(mx.zeros), cloned(network)
    network.apply(lambda each: zeros(each.shape, dtype if each.dtype == mx.float32 else each.dtype))
    if rank := settings.lora.rank:
        language = network.freeze().get(LANGUAGE, network)
        linear_to_lora_layers(language, len(language.layers), {"rank": rank, "scale": 1.0, "dropout": 0.0})
    mx.eval(network.get(LANGUAGE, network).parameters())
    return network


def _trained_numbers(network: nn.Module, settings: Settings) -> int:
    lora = settings.lora
    language, others = network.get(LANGUAGE, network), vision_side(network) * lora.vision
    if not lora.rank:
        return _count(language) * lora.language + sum(map(_count, others))
    adapts_experts = not vision_side(network)  # mlx-lm does, and mlx-vlm does not.
    blocks = language.layers * lora.language
    return lora.rank * sum(
        map(sum, linear_shapes(*blocks, *others, experts_per_token=1 << 30 if adapts_experts else 1))
    )


def _copies(settings: Settings) -> int:
    return settings.method.num_generations if isinstance(settings.method, RewardedMethod) else 1


def _vocabulary(outline: Outline) -> int:
    config = outline.config
    text = config | (config.get("text_config") or config.get("language_config") or {})
    return int(text.get("vocab_size") or len(outline.chat.vocabulary()))


def _has_packed_tower(outline: Outline) -> bool:
    """Most conversions leave it as it was."""
    index = outline.folder / "model.safetensors.index.json"
    names = json.loads(index.read_bytes()).get("weight_map", ()) if index.is_file() else ()
    return any(name.endswith(".scales") and name.startswith(("vision", "visual")) for name in names)


def _count(module: nn.Module) -> int:
    return sum(array.size for array in dict(tree_flatten(module.parameters())).values())


def _float_type(outline: Outline, settings: Settings) -> mx.Dtype:
    stored = outline.config.get("dtype") or outline.config.get("torch_dtype")
    return compute_dtype(settings.model.dtype) or FLOAT_TYPES.get(str(stored), mx.bfloat16)
