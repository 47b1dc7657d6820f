"""How far a model has moved from its base, over the base's own replies.

Only the base's likeliest tokens at each place are kept, so its weights are not needed again.
Axis letters: B replies, T tokens, N tokens without padding, K likeliest tokens, V vocabulary.
"""

from itertools import chain, islice

import mlx.core as mx
import numpy as np

from engine.core.control import Control, Unshown
from engine.core.records import Rollout
from engine.learners.planning import plan_passes, with_prefixes
from engine.models.passes.logprobs import in_chunks
from engine.models.policy import Policy
from engine.objectives.distillation import coarse_kl, logprobs_of
from engine.tokens.micro_batch import MicroBatch
from engine.tokens.prompt import Prompt
from engine.tokens.sequences import TokenSequence

KEPT_TOKENS = 8


def as_sequence(prompt: Prompt, reply: list[int]) -> TokenSequence:
    return TokenSequence.replying(prompt, reply, [1.0] * len(reply), Rollout("", reply, [], "stop"))


def plan(model: Policy, sequences: list[TokenSequence]) -> list[MicroBatch]:
    return plan_passes(model.budget, [[each] for each in sequences], divisible=False)


def likeliest(base: Policy, sequences: list[TokenSequence], control: Control) -> list[dict[str, list[object]]]:
    """For each sequence, what `kl_BT` needs in its `fixed`."""

    def compute(hidden_ND: mx.array, _: slice) -> list[mx.array]:
        logits_NV = base.logits_of(hidden_ND)
        tokens_NK = mx.argpartition(logits_NV, -KEPT_TOKENS, axis=-1)[:, -KEPT_TOKENS:]
        return [tokens_NK, logprobs_of(logits_NV, tokens_NK)]

    found = {}
    for part in with_prefixes(base, plan(base, sequences), Unshown(control)):
        chunk_tokens, layer = base.budget.chunk_tokens, base.backend.output_head.layer
        mx.eval(arrays := in_chunks(compute, base.hidden(part), chunk_tokens, layer, with_gradient=False))
        tokens, logprobs = (iter(np.array(each).tolist()) for each in arrays)
        for each in part.sequences:
            length = len(each.reply)
            found[each.prompt] = {"tokens": [*islice(tokens, length)], "logprobs": [*islice(logprobs, length)]}
    return [found[each.prompt] for each in sequences]


def kl_BT(policy: Policy, part: MicroBatch) -> mx.array:
    """0 at padding."""
    tokens_NK, base_NK = (
        mx.array(list(chain.from_iterable(each.fixed[name] for each in part.sequences)))
        for name in ("tokens", "logprobs")
    )
    return policy.per_token(
        part, lambda logits, rows: [coarse_kl(base_NK[rows], logprobs_of(logits, tokens_NK[rows]))]
    )[0]


def summed_kl(policy: Policy, sequences: list[TokenSequence], control: Control) -> float:
    parts = with_prefixes(policy, plan(policy, sequences), Unshown(control))
    return sum(float(kl_BT(policy, part).sum()) for part in parts)
