"""Decodes all of a batch's completions together. Axis letters: B completions, V vocabulary."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import mlx.core as mx
import numpy as np

from engine.core.errors import TillerError
from engine.core.randomness import Key, stream
from engine.core.records import Finish
from engine.methods.base import Sampling
from engine.models.decoders import Decoder, Prefixes
from engine.models.policy import Policy
from engine.tokens.chat import Chat
from engine.tokens.prompt import Prompt

RESERVED_TOKENS = 256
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
    # The most tokens that it may have, if that is fewer than `Sampling.max_length`.
    limit: int | None = None


def decode(
    policy: Policy,
    prompts: list[Prompt],
    samples: list[Sample],
    sampling: Sampling,
    between_tokens: Callable[[], None] = lambda: None,
    between_prompts: Callable[[], None] = lambda: None,
) -> Prefixes:
    """Writes `samples`, an equal number in a row for each prompt. Memory allows only the last wave's prefixes."""
    waiting, limit, prefixes = iter(samples), sampling.max_length, Prefixes()
    for together, copies in waves(policy, prompts, len(samples) // len(prompts), limit):
        between_prompts()
        for decoder in policy.backend.decoders(together, copies, min(limit, RESERVED_TOKENS), between_prompts):
            prefixes = decoder.prefixes
            decode_batch(policy, decoder, list(islice(waiting, decoder.rows)), sampling, between_tokens)
    return prefixes


def waves(policy: Policy, prompts: list[Prompt], copies: int, limit: int) -> list[tuple[list[Prompt], int]]:
    """Prompts to decode together, with how many completions of each. A group that is too large is divided."""
    most_rows = policy.budget.decoding_rows(max(map(len, prompts)) + limit)
    if at_once := most_rows // copies:
        return [(prompts[start : start + at_once], copies) for start in range(0, len(prompts), at_once)]
    return [([prompt], min(most_rows, copies - start)) for prompt in prompts for start in range(0, copies, most_rows)]


def decode_batch(
    policy: Policy,
    decoder: Decoder,
    batch: list[Sample],
    sampling: Sampling,
    between_tokens: Callable[[], None],
    on_stop: Callable[[Sample, int], None] | None = None,
) -> None:
    """The next token's graph is built while the device works on this one's, and is evaluated only if it is needed.

    `on_stop` is told of a sample that stops short of its limit, and of its row, which then holds all of its tokens.
    """
    limit = max(sample.limit or sampling.max_length for sample in batch)
    temperature, filters = sampling.temperature, (sampling.top_k, sampling.top_p, sampling.min_p)
    uniforms = mx.array(np.stack([stream(*sample.key).random((limit, 2), np.float32) for sample in batch]))
    drawn = _draw_compiled(policy.allowed(decoder.first_logits()), temperature, uniforms[:, 0], *filters)
    for position in range(1, limit + 1):
        between_tokens()
        # Evaluating the cache too keeps its graph, and Metal's count of live buffers, from growing.
        mx.async_eval(drawn, [layer.state for layer in decoder.cache])
        writing, written = batch, drawn
        if position < limit:
            tokens_B, unfinished = drawn[0], [row for row, sample in enumerate(batch) if sample.finish is None]
            if decoder.can_drop_rows and len(unfinished) <= (1 - _FINISHED_SHARE_TO_DROP) * len(batch):
                kept = mx.array(unfinished)
                decoder.keep(kept)
                batch, tokens_B, uniforms = [batch[row] for row in unfinished], tokens_B[kept], uniforms[kept]
            drawn = _draw_compiled(
                policy.allowed(decoder.next_logits(tokens_B)), temperature, uniforms[:, position], *filters
            )
        columns: list[Any] = [array.tolist() for array in written]
        for sample, token, logprob, entropy in zip(writing, *columns, strict=True):
            if sample.finish is None:
                _append(sample, token, logprob, entropy, policy.chat, sampling)
                if on_stop and sample.finish and position < (sample.limit or limit):
                    on_stop(sample, next(row for row, each in enumerate(batch) if each is sample))
        if all(sample.finish for sample in batch):
            return


def _append(sample: Sample, token: int, logprob: float, entropy: float, chat: Chat, sampling: Sampling) -> None:
    if not math.isfinite(logprob):
        raise TillerError(
            "The model's logits are not finite. If training caused it, fork from an earlier step with a lower "
            "train.learning_rate; otherwise set model.dtype to bfloat16 or float32."
        )
    sample.token_ids.append(token)
    sample.logprobs.append(logprob)
    sample.summed_entropy += entropy
    if token in chat.end_tokens or any(_has_written(text, sample, chat) for text in sampling.stop):
        sample.finish = "stop"
    elif len(sample.token_ids) == (sample.limit or sampling.max_length):
        sample.finish = "length"


def _has_written(text: str, sample: Sample, chat: Chat) -> bool:
    """It spans at most a token for each of its bytes. One more keeps a leading space that decoding would drop."""
    return text in chat.as_seen(sample.token_ids[-len(text.encode()) - 1 :])


def draw_tokens(
    logits_BV: mx.array,
    temperature: float,
    uniforms_B2: mx.array,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> tuple[mx.array, mx.array, mx.array]:
    """A token per row, its log-probability and the row's entropy, all at `temperature`. 0 is greedy.

    The filters change only which tokens can be drawn.
    """
    logits_BV = logits_BV.astype(mx.float32) / (temperature or 1.0)
    logits_BV = logits_BV - logits_BV.max(axis=-1, keepdims=True)
    weights_BV = mx.exp(logits_BV)
    total_B = weights_BV.sum(axis=-1)
    tokens_B = (
        _draw_in_blocks(filtered(weights_BV, top_k, top_p, min_p), uniforms_B2)
        if temperature
        else logits_BV.argmax(axis=-1)
    )
    logprobs_B = mx.take_along_axis(logits_BV, tokens_B[:, None], axis=-1)[:, 0] - mx.log(total_B)
    entropy_B = mx.log(total_B) - mx.where(weights_BV > 0, weights_BV * logits_BV, 0).sum(axis=-1) / total_B
    return tokens_B.astype(mx.int32), logprobs_B, entropy_B


# It fuses the passes over the vocabulary. `engine.host.device` turns compiling off where it does not pay.
_draw_compiled = mx.compile(draw_tokens)


def filtered(weights_BV: mx.array, top_k: int, top_p: float, min_p: float) -> mx.array:
    """In transformers' order. The likeliest token has weight 1, and tokens of equal weight stay or go together."""
    has_top_k = 0 < top_k < weights_BV.shape[-1]
    if not (has_top_k or top_p < 1 or min_p):
        return weights_BV
    least_B1 = mx.topk(weights_BV, top_k).min(axis=-1, keepdims=True) if has_top_k else mx.array(0.0)
    if top_p < 1:
        # Summed from the smallest up, which keeps their share from being rounded away.
        rising = mx.sort(mx.topk(weights_BV, top_k) if has_top_k else weights_BV)
        sums = mx.cumsum(rising, axis=-1)
        least_B1 = mx.where(sums > (1 - top_p) * sums[:, -1:], rising, 1.0).min(axis=-1, keepdims=True)
    return mx.where(weights_BV >= mx.maximum(least_B1, min_p), weights_BV, 0)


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
