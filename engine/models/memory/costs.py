"""What a backward pass holds in memory, from a network's shapes. `benchmarks/memory.py` checks these factors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from engine.host.device import peak_bytes_of
from engine.models.passes.lean_gradients import swiglu_callers
from engine.models.passes.output_head import OutputHead
from engine.models.passes.training_mode import training_mode
from engine.models.weights.names import language_config, language_side, vision_side
from engine.tokens.prompt import Prompt

_SHORT_ROW, _LONG_ROW = 16, 64
# A GPU frees its buffers in no fixed order. Coarse steps keep that from changing the plan from one run to the next.
_STEPS_PER_DOUBLING = 6


@dataclass(frozen=True)
class Kept:
    """How many numbers a backward pass keeps for each input and output of a linear layer."""

    language: float = 1.25
    tower: float = 1.35


# By `model_type`. GELU in its tanh form leaves twice as much behind as SwiGLU does. Any other type is measured.
KNOWN_ARCHITECTURES = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "qwen2_5_vl", "glm_ocr"), Kept()),
    **dict.fromkeys(("idefics3", "smolvlm", "deepseekocr"), Kept(tower=1.6)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), Kept(tower=2.4)),
    **dict.fromkeys(("gemma3", "gemma3_text"), Kept(language=2.45, tower=2.4)),
}
_UNKNOWN = Kept(tower=2.4)
# For each value that a gated-delta layer writes, in float32, and for each row's state.
_KEPT_PER_DELTA_VALUE, _KEPT_PER_STATE = 14, 0.8
# A float32 adapter keeps a float32 copy of a half-precision input.
_BYTES_PER_WIDENED_INPUT = 3.5
# A lean pass does without two of SwiGLU's five arrays. Its bfloat16 adapters keep their input, and no wider copy.
_SPARED_PER_GATED, _SPARED_OF_WIDENED = 2, 0.65
# Attention is float32 in any network, and so are the keys and values that it keeps.
_SCORE_BYTES = 4


@dataclass(frozen=True)
class TowerSize:
    """The numbers into and out of a tower's linear layers, and its attention scores. `largest` is one layer's."""

    inputs: int = 0
    outputs: int = 0
    largest_output: int = 0
    scores: int = 0
    largest_scores: int = 0


@dataclass(frozen=True)
class PassSize:
    """Rows that continue prompts. With no `prompts`, theirs has been read in another pass."""

    prompts: int
    prompt_length: int
    rows: int = 0
    row_length: int = 0
    tower: TowerSize = TowerSize()

    @property
    def tokens(self) -> int:
        return self.prompts * self.prompt_length + self.rows * self.row_length


@dataclass(frozen=True)
class Costs:
    """In bytes. `per_token` is of one layer, and `per_pair` of one attention layer's token and one it attends to.

    Of `per_token`, a lean pass does without `spared_per_token`.
    """

    weights: float
    number: float
    vocabulary: int
    layers: int
    attention_layers: int
    hidden: int
    per_token: float
    spared_per_token: float
    per_pair: float
    cache_per_token: float
    state_per_row: float
    kept_by_tower: float
    has_tower: bool
    is_known: bool

    @classmethod
    def of(
        cls, network: nn.Module, config: dict[str, Any], weights: float, dtype: mx.Dtype, vocabulary: int, is_lora: bool
    ) -> "Costs":
        number = dtype.size
        layers = language_side(network).layers
        text = language_config(config)
        kept = KNOWN_ARCHITECTURES.get(str(config.get("model_type")), _UNKNOWN)
        hidden = text.get("hidden_size") or text.get("n_embd") or 2048
        heads = text.get("num_attention_heads") or text.get("n_head") or 16
        cached = 2 * (text.get("num_key_value_heads") or heads) * (text.get("head_dim") or hidden // heads)
        delta_layers = sum("linear_attn" in layer for layer in layers if isinstance(layer, nn.Module))
        values = delta_layers * text.get("linear_num_value_heads", 0) * text.get("linear_value_head_dim", 0)
        shapes = linear_shapes(*layers, experts_per_token=text.get("num_experts_per_tok") or 8)
        widened = _BYTES_PER_WIDENED_INPUT * sum(inputs for _, inputs in shapes) if is_lora and number < 4 else 0
        per_token = kept.language * number * sum(map(sum, shapes)) + widened + _KEPT_PER_DELTA_VALUE * 4 * values
        gated = text.get("intermediate_size", 0) * len(layers) if swiglu_callers(language_side(network)) else 0
        spared = _SPARED_PER_GATED * number * gated + _SPARED_OF_WIDENED * widened * (dtype == mx.bfloat16)
        return cls(
            weights,
            number,
            vocabulary,
            layers=len(layers),
            attention_layers=len(layers) - delta_layers,
            hidden=hidden,
            per_token=per_token / len(layers),
            spared_per_token=0 if kept is _UNKNOWN else spared / len(layers),
            per_pair=_SCORE_BYTES * heads,
            cache_per_token=number * cached * (len(layers) - delta_layers),
            state_per_row=4 * values * text.get("linear_key_head_dim", 0),
            kept_by_tower=kept.tower,
            has_tower=bool(vision_side(network)),
            is_known=kept is not _UNKNOWN,
        )

    def language_bytes(self, size: PassSize, is_checkpointed: bool = False) -> float:
        """The layer in hand holds its gradients too. A text prompt's last layer gives only its keys and values."""
        layers, attending = (1, 1) if is_checkpointed else (self.layers, self.attention_layers)
        idle = not (self.has_tower or is_checkpointed)
        of_prompts, of_rows = size.prompts * size.prompt_length, size.rows * size.row_length
        length = size.prompt_length + size.row_length
        pairs = of_prompts * size.prompt_length * max(0, attending - idle) + of_rows * length * (attending + 2)
        kept_inputs = self.number * self.hidden * self.layers * size.tokens if is_checkpointed else 0
        return (
            self.per_token * (of_prompts * (layers - idle) + of_rows * (layers + 1))
            + self.per_pair * pairs
            + self.cache_per_token / self.number * _SCORE_BYTES * size.rows * length
            + _KEPT_PER_STATE * self.state_per_row * (size.prompts + size.rows)
            + kept_inputs
        )

    def tower_bytes(self, tower: TowerSize, is_checkpointed: bool, has_cpu_math: bool) -> float:
        """MLX's own attention keeps its scores as well as their softmax."""
        in_hand = 10 * 4 * tower.largest_output
        if is_checkpointed:
            return in_hand + _SCORE_BYTES * 2 * tower.largest_scores + self.number * 14 * tower.largest_output
        scores = tower.scores * (1 if has_cpu_math else 1.9)
        kept = self.number * self.kept_by_tower * (tower.inputs + tower.outputs) + _SCORE_BYTES * scores
        return in_hand + kept + (2.4 * tower.inputs if self.number < 4 else 0)

    def frozen_tower_bytes(self, tower: TowerSize) -> float:
        """With no gradient, memory holds one layer at a time."""
        return (7 * 4 + 3 * self.number) * tower.largest_output + _SCORE_BYTES * tower.largest_scores


def linear_shapes(*modules: nn.Module, experts_per_token: int = 1 << 30) -> list[tuple[int, int]]:
    """Outputs and inputs, unpacked. A layer of experts counts as those that a token goes through."""
    shapes = []
    for each in (each for module in modules for each in module.modules()):
        if "Linear" in type(each).__name__ and "weight" in each:
            *experts, outputs, inputs = each["weight"].shape
            shapes += [(outputs, inputs * 32 // getattr(each, "bits", 32))] * min([*experts, 1][0], experts_per_token)
    return shapes


def measured_costs(
    costs: Costs, head: OutputHead, forward: Callable[[nn.Module, Prompt], mx.array], token: int
) -> Costs:
    """For an architecture that is not known: the difference of two backward passes is what grows with the tokens."""
    network = head.network

    def backward(length: int) -> None:
        with training_mode(network), head.bypassed():
            _, tree = nn.value_and_grad(
                network, lambda: forward(network, Prompt([token] * length)).astype(mx.float32).sum()
            )()
        # The gradients of whole matrices would hide the activations.
        mx.eval([each for name, each in dict(tree_flatten(tree)).items() if "lora_" in name or each.ndim == 1])

    def growth(of: Costs) -> float:
        return of.language_bytes(PassSize(0, 0, 1, _LONG_ROW)) - of.language_bytes(PassSize(0, 0, 1, _SHORT_ROW))

    measured = peak_bytes_of(lambda: backward(_LONG_ROW)) - peak_bytes_of(lambda: backward(_SHORT_ROW))
    of_attention = growth(replace(costs, per_token=0))
    factor = max(1.0, (measured - of_attention) / max(1.0, growth(costs) - of_attention))
    rounded = 2 ** (round(_STEPS_PER_DOUBLING * math.log2(factor)) / _STEPS_PER_DOUBLING)
    return replace(costs, per_token=rounded * costs.per_token)
