"""Whether a run packs its rows: its settings must allow it, and its model must pass a trial."""

import mlx.core as mx
from mlx import nn

from engine.models.passes.logprobs import plain_logprobs, token_logprobs
from engine.models.passes.packing import has_only_attention, of_targets, packed_outputs
from engine.models.passes.shared_prompt import padded
from engine.models.text.sharing_check import why_passes_disagree
from engine.settings import Settings
from engine.tokens.packing import Packing

# Short, so that a sequence crosses spans and a span holds several sequences.
_TRIED_SPAN_TOKENS = 5


def may_pack(settings: Settings) -> bool:
    """Dropout's masks follow from a pass's shape, and rows that shared a token would share its mask."""
    return not settings.method.scores_samples and not settings.lora.dropout


def why_rows_cannot_be_packed(network: nn.Module, tokens: list[int]) -> str | None:
    """Two prompts that begin alike, with two completions each."""
    if not has_only_attention(network):
        return "it has layers other than attention."
    tokens = tokens * 12
    prompts, completions = [tokens[:7], tokens[:3] + tokens[5:7]], [tokens[start : start + 3] for start in (7, 2, 9, 4)]
    packing = Packing.of(prompts, completions)

    def packed(tried: nn.Module) -> mx.array:
        logits_BTV = of_targets(packed_outputs(tried, packing, _TRIED_SPAN_TOKENS), packing)
        return token_logprobs(logits_BTV, padded(completions), 1.0)

    def difference(tried: nn.Module) -> float:
        return float(mx.abs(packed(tried) - plain_logprobs(tried, prompts, completions, 1.0)).mean())

    return why_passes_disagree(network, difference, lambda: packed(network))
