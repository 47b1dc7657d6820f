"""Decodes all of a batch's completions together. Axis letters: B completions, V vocabulary."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from engine.core.errors import TillerError
from engine.core.randomness import Key, stream
from engine.core.records import Finish
from engine.methods.base import Sampling
from engine.models.passes.decoding import Decoder, Prefixes, RowCache
from engine.models.policy import Policy
from engine.tokens.chat import Chat
from engine.tokens.prompt import Prompt

# Dropping finished rows copies the cache, so it waits until this share of the batch has finished.
_FINISHED_SHARE_TO_DROP = 0.25


class Wave(NamedTuple):
    """Prompts that are read together, with how many completions of each."""

    prompts: list[Prompt]
    copies: int

    @property
    def rows(self) -> int:
        return len(self.prompts) * self.copies


def waves(prompts: list[Prompt], copies: int, most_rows: int) -> list[Wave]:
    """A group that is too large is divided."""
    if at_once := most_rows // copies:
        return [Wave(prompts[start : start + at_once], copies) for start in range(0, len(prompts), at_once)]
    return [
        Wave([prompt], min(most_rows, copies - start)) for prompt in prompts for start in range(0, copies, most_rows)
    ]


def refills(prompts: list[Prompt], copies: int, most_rows: int) -> list[Wave]:
    """Smaller waves, each of which joins the batch once it has room. A divided group's each read its prompt again."""
    return waves(prompts, copies, max(most_rows // 2, copies) if copies <= most_rows else max(1, most_rows * 3 // 4))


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


Unfinished = list[tuple[Sample, RowCache]]


@dataclass(eq=False)
class _Row:
    sample: Sample
    # Two for each token that it may write.
    uniforms: np.ndarray

    @property
    def may_go_on(self) -> bool:
        """After the token that has been drawn, and not yet read."""
        return self.sample.finish is None and len(self.sample.token_ids) + 1 < len(self.uniforms)


def decode(
    policy: Policy,
    prompts: list[Prompt],
    samples: list[Sample],
    sampling: Sampling,
    between_tokens: Callable[[], None] = lambda: None,
    between_prompts: Callable[[], None] = lambda: None,
) -> Prefixes:
    """Writes `samples`, an equal number in a row for each prompt. Memory allows only the last wave's prefixes.

    If they do not all fit, more join the batch as its rows end, so that a long completion does not run alone.
    """
    waiting, prefixes, copies, limit = iter(samples), Prefixes(), len(samples) // len(prompts), sampling.max_length
    between_prompts()
    decoders, most_rows = policy.plan_decoding(prompts, copies, limit)
    is_refilled = len(samples) > most_rows and policy.refills
    planned = (refills if is_refilled else waves)(prompts, copies, most_rows)
    write, unfinished = partial(decode_batch, policy, sampling=sampling, between_tokens=between_tokens), Unfinished()
    for wave, following in zip_longest(planned, planned[1:]):
        between_prompts()
        for decoder in decoders(wave.prompts, wave.copies, between_prompts):
            prefixes, batch = decoder.prefixes, list(islice(waiting, len(decoder)))
            if unfinished:  # The new rows draw a token, and are then in the same state as the old.
                unfinished += write(decoder, batch, leave_at=len(batch))
                batch, last = [sample for sample, _ in unfinished], [sample.token_ids[-1:] for sample, _ in unfinished]
                decoder = policy.resumed([row for _, row in unfinished], last, limit)
                unfinished.clear()
            unfinished = write(decoder, batch, leave_at=most_rows - following.rows if is_refilled and following else 0)
    return prefixes


def decode_batch(
    policy: Policy,
    decoder: Decoder,
    batch: list[Sample],
    sampling: Sampling,
    between_tokens: Callable[[], None],
    on_stop: Callable[[Sample, int], None] | None = None,
    leave_at: int = 0,
) -> Unfinished:
    """The device is given the next token's work before this token is read back, so it never waits for Python.

    `on_stop` is told of a sample that stops short of its limit, and of its row, which then holds all of its tokens.
    Once no more than `leave_at` are unfinished, those leave the batch, with their last token still to be read.
    """
    read, filters = policy.reader(decoder), (sampling.top_k, sampling.top_p, sampling.min_p)
    rows = [
        _Row(sample, stream(*sample.key).random((sample.limit or sampling.max_length, 2), np.float32))
        for sample in batch
    ]

    def submit(logits_BV: mx.array, unread: int) -> tuple[mx.array, mx.array]:
        uniforms_B2 = mx.array(
            np.stack([row.uniforms[(len(row.sample.token_ids) + unread) % len(row.uniforms)] for row in rows])
        )
        tokens_B, *figures = _draw_compiled(policy.allowed(logits_BV), sampling.temperature, uniforms_B2, *filters)
        # One array is one read. Evaluating the cache too keeps its graph, and Metal's count of buffers, from growing.
        drawn_B3 = mx.stack([tokens_B.astype(mx.float32), *figures], axis=1)
        mx.async_eval(tokens_B, drawn_B3, [layer.state for layer in decoder.cache])
        return tokens_B, drawn_B3

    between_tokens()
    tokens_B, drawn_B3 = submit(decoder.logits_BV, unread=0)
    while True:
        writing, written_B3 = rows, drawn_B3
        going = [number for number, row in enumerate(rows) if row.may_go_on]
        if goes_on := len(going) > leave_at:
            if decoder.can_drop_rows and len(going) <= (1 - _FINISHED_SHARE_TO_DROP) * len(rows):
                decoder.keep(kept := mx.array(going))
                rows, tokens_B = [rows[number] for number in going], tokens_B[kept]
            tokens_B, drawn_B3 = submit(read(tokens_B), unread=1)
        figures: Any = written_B3.tolist()
        for row, (token, logprob, entropy) in zip(writing, figures, strict=True):
            if (sample := row.sample).finish is None:
                _append(sample, int(token), logprob, entropy, policy.chat, sampling)
                if on_stop and sample.finish and len(sample.token_ids) < len(row.uniforms):
                    on_stop(sample, rows.index(row))
        if not goes_on or all(row.sample.finish for row in rows):
            return [(row.sample, decoder.extract(number)) for number, row in enumerate(rows) if not row.sample.finish]
        between_tokens()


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
