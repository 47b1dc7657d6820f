"""Log-probabilities of given completions. Axis letters: B completions, T tokens, V vocabulary."""

import mlx.core as mx
from mlx import nn

from engine.models.passes.shared_cache import one_copy_attention
from engine.models.passes.shared_prompt import Cache, padded, prefill, spread
from engine.tokens.micro_batch import LEAST_WIDTH


def shared_prompt_logits(
    network: nn.Module,
    prompts: list[list[int]],
    targets_BT: mx.array,
    prefix: Cache | None = None,
    one_copy: bool = False,
) -> mx.array:
    """(B, T, V), for an equal number of consecutive completions per prompt. Padding holds no meaning."""
    copies = len(targets_BT) // len(prompts)
    cache = spread(prefix or prefill(network, prompts), copies, targets_BT.shape[1], one_copy)
    last_B1 = mx.repeat(mx.array([prompt[-1:] for prompt in prompts]), copies, axis=0)
    with one_copy_attention():
        logits_BTV: mx.array = network(mx.concatenate([last_B1, targets_BT[:, :-1]], axis=1), cache=cache)
    return logits_BTV


def plain_logits(network: nn.Module, prompts: list[list[int]], targets_BT: mx.array) -> mx.array:
    """The same from whole sequences, with no cache. Every architecture can do this."""
    rows = []
    for prompt, targets in zip(prompts, mx.split(targets_BT, len(prompts)), strict=True):
        inputs = mx.concatenate([mx.array([prompt] * len(targets)), targets[:, :-1]], axis=1)
        rows.append(network(inputs)[:, -targets.shape[1] :])
    return mx.concatenate(rows)


def shared_prompt_logprobs(
    network: nn.Module, prompts: list[list[int]], completions: list[list[int]], temperature: float
) -> mx.array:
    targets_BT = padded(completions, LEAST_WIDTH)
    return token_logprobs(shared_prompt_logits(network, prompts, targets_BT), targets_BT, temperature)


def plain_logprobs(
    network: nn.Module, prompts: list[list[int]], completions: list[list[int]], temperature: float
) -> mx.array:
    targets_BT = padded(completions, LEAST_WIDTH)
    return token_logprobs(plain_logits(network, prompts, targets_BT), targets_BT, temperature)


def token_logprobs(logits_BTV: mx.array, targets_BT: mx.array, temperature: float) -> mx.array:
    logits_BTV = logits_BTV.astype(mx.float32)
    logits_BTV = logits_BTV if temperature == 1 else logits_BTV / temperature
    chosen_BT = mx.take_along_axis(logits_BTV, targets_BT[..., None], axis=-1)[..., 0]
    # Written out, so that the gradient uses these exponentials again. That of `logsumexp` takes its own.
    largest_BT1 = mx.stop_gradient(logits_BTV.max(axis=-1, keepdims=True))
    return chosen_BT - largest_BT1[..., 0] - mx.log(mx.exp(logits_BTV - largest_BT1).sum(axis=-1))
