"""Decodes all of a batch's completions together. Axis letters: B completions, V vocabulary."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from engine.errors import TillerError
from engine.models.policy import Policy
from engine.models.shared_prompt import Cache, shared_prompt_cache
from engine.randomness import Key, stream
from engine.records import Finish

_RESERVED_TOKENS = 256
# Dropping finished rows copies the cache, so it waits until this share of the batch has finished.
_FINISHED_SHARE_TO_DROP = 0.25


@dataclass
class Sample:
    """One completion. Its tokens depend on its key, not on what else is in the batch."""

    key: Key
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    summed_entropy: float = 0.0
    finish: Finish | None = None


def decode(
    policy: Policy,
    prompts: list[list[int]],
    samples: list[Sample],
    temperature: float,
    limit: int,
    between_tokens: Callable[[], None],
) -> None:
    """Write `samples`, an equal number in a row for each prompt, up to an end token or `limit` tokens."""
    copies = len(samples) // len(prompts)
    if policy.shares_prompts:
        cache = shared_prompt_cache(policy.network, prompts, copies, room=min(limit, _RESERVED_TOKENS))
        inputs = mx.repeat(mx.array([prompt[-1:] for prompt in prompts]), copies, axis=0)
        _decode_batch(policy, cache, inputs, samples, temperature, limit, between_tokens)
        return
    for index, prompt in enumerate(prompts):
        group = samples[index * copies : (index + 1) * copies]
        cache = make_prompt_cache(policy.network)
        _decode_batch(policy, cache, mx.array([prompt] * copies), group, temperature, limit, between_tokens)


def _decode_batch(
    policy: Policy,
    cache: Cache,
    inputs: mx.array,
    batch: list[Sample],
    temperature: float,
    limit: int,
    between_tokens: Callable[[], None],
) -> None:
    uniforms = mx.array(np.stack([stream(*sample.key).random((limit, 2), np.float32) for sample in batch]))
    for position in range(limit):
        between_tokens()
        logits_BV = policy.network(inputs, cache=cache)[:, -1]
        drawn = draw_tokens(logits_BV, temperature, uniforms[:, position])
        # Evaluating the cache too keeps its graph, and Metal's count of live buffers, from growing.
        mx.eval(drawn, [layer.state for layer in cache])
        columns: list[Any] = [array.tolist() for array in drawn]
        for sample, token, logprob, entropy in zip(batch, *columns, strict=True):
            if sample.finish is None:
                _append(sample, token, logprob, entropy, policy.chat.end_tokens, limit)
        unfinished = [row for row, sample in enumerate(batch) if sample.finish is None]
        if not unfinished:
            return
        inputs = drawn[0][:, None]
        if policy.shares_prompts and len(unfinished) <= (1 - _FINISHED_SHARE_TO_DROP) * len(batch):
            kept = mx.array(unfinished)
            for layer in cache:
                layer.filter(kept)
            batch, inputs, uniforms = [batch[row] for row in unfinished], inputs[kept], uniforms[kept]


def _append(sample: Sample, token: int, logprob: float, entropy: float, end_tokens: set[int], limit: int) -> None:
    if not math.isfinite(logprob):
        raise TillerError(
            "The model's logits are not finite. If training caused it, fork from an earlier step with a lower "
            "train.learning_rate; otherwise set model.dtype to bfloat16 or float32."
        )
    sample.token_ids.append(token)
    sample.logprobs.append(logprob)
    sample.summed_entropy += entropy
    if token in end_tokens:
        sample.finish = "stop"
    elif len(sample.token_ids) == limit:
        sample.finish = "length"


def draw_tokens(logits_BV: mx.array, temperature: float, uniforms_B2: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """A token per row, its log-probability and the row's entropy, all at `temperature`. 0 is greedy."""
    logits_BV = logits_BV.astype(mx.float32) / (temperature or 1.0)
    logits_BV = logits_BV - logits_BV.max(axis=-1, keepdims=True)
    weights_BV = mx.exp(logits_BV)
    total_B = weights_BV.sum(axis=-1)
    tokens_B = _draw_in_blocks(weights_BV, uniforms_B2) if temperature else logits_BV.argmax(axis=-1)
    logprobs_B = mx.take_along_axis(logits_BV, tokens_B[:, None], axis=-1)[:, 0] - mx.log(total_B)
    entropy_B = mx.log(total_B) - mx.where(weights_BV > 0, weights_BV * logits_BV, 0).sum(axis=-1) / total_B
    return tokens_B.astype(mx.int32), logprobs_B, entropy_B


def _draw_in_blocks(weights_BV: mx.array, uniforms_B2: mx.array) -> mx.array:
    """A block of the vocabulary, then a token in it: one float32 running sum would lose the rare tokens."""
    rows, vocabulary = weights_BV.shape
    side = math.isqrt(vocabulary - 1) + 1
    blocks = mx.pad(weights_BV, [(0, 0), (0, side * side - vocabulary)]).reshape(rows, side, side)
    block_B = _invert_distribution(blocks.sum(axis=-1), uniforms_B2[:, 0])
    return block_B * side + _invert_distribution(blocks[mx.arange(rows), block_B], uniforms_B2[:, 1])


def _invert_distribution(weights: mx.array, uniforms: mx.array) -> mx.array:
    cumulative = mx.cumsum(weights, axis=-1)
    # Rounding must not land the draw on an entry that has no weight.
    possible = mx.where(weights > 0, cumulative, 0)
    return (possible >= (1 - uniforms[:, None]) * possible.max(axis=-1, keepdims=True)).argmax(axis=-1)
